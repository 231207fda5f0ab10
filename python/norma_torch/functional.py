"""The norms as functions. They take the arguments of `torch.nn.functional`'s, and Norma's options as keywords."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from typing_extensions import Unpack

from ._formulas import Options, wide_dtype
from ._operator import has_kernels, norm
from ._rows import Activation, RowOptions, activated, in_kernel_dtypes, modulated, row_norm

__all__ = [
    "Activation",
    "RowOptions",
    "add_layer_norm",
    "add_rms_norm",
    "batch_norm",
    "group_norm",
    "instance_norm",
    "l2_norm",
    "layer_norm",
    "normalize",
    "rms_norm",
    "weight_norm",
]


def layer_norm(
    input: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    **options: Unpack[RowOptions],
) -> Tensor:
    """(x − mean) / sqrt(var + eps) · weight + bias, over the last axes."""
    return row_norm("layer_norm", input, None, normalized_shape, weight, bias, eps, **options)[0]


def rms_norm(
    input: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    **options: Unpack[RowOptions],
) -> Tensor:
    """x / sqrt(mean(x²) + eps) · weight, over the last axes. The default eps is 2⁻²³, or 2⁻⁵² for f64."""
    return row_norm("rms_norm", input, None, normalized_shape, weight, None, eps, **options)[0]


def add_layer_norm(
    input: Tensor,
    residual: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    **options: Unpack[RowOptions],
) -> tuple[Tensor, Tensor]:
    """The `layer_norm` of input + residual, and that sum in the residual's dtype."""
    return _with_sum(residual, row_norm("layer_norm", input, residual, normalized_shape, weight, bias, eps, **options))


def add_rms_norm(
    input: Tensor,
    residual: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    **options: Unpack[RowOptions],
) -> tuple[Tensor, Tensor]:
    """The `rms_norm` of input + residual, and that sum in the residual's dtype."""
    return _with_sum(residual, row_norm("rms_norm", input, residual, normalized_shape, weight, None, eps, **options))


def l2_norm(input: Tensor, dim: int = -1, eps: float = 1e-6, *, out_dtype: torch.dtype | None = None) -> Tensor:
    """x / sqrt(Σx² + eps), where the sum runs along `dim`."""
    if out_dtype is None:
        return norm(input, None, None, Options("l2_norm", (dim,), eps))[0]
    x, written = in_kernel_dtypes(input, out_dtype, narrows=dim in (-1, input.dim() - 1))
    return norm(x, None, None, Options("l2_norm", (dim,), eps, written))[0].to(out_dtype)


def normalize(input: Tensor, p: float = 2.0, dim: int | Sequence[int] = 1, eps: float = 1e-12) -> Tensor:
    """x / max(‖x‖, eps). The kernels take p = 2 along one axis of real numbers, and PyTorch the rest."""
    if p != 2 or not isinstance(dim, int) or input.dim() == 0 or input.is_complex():
        return F.normalize(input, p, dim, eps)  # type: ignore[arg-type]
    return norm(input, None, None, Options("normalize", (dim,), eps))[0]


def weight_norm(v: Tensor, g: Tensor, dim: int | None = 0) -> Tensor:
    """g · v / ‖v‖, with one norm for each index of `dim`. As in PyTorch, -1 and None mean one for the whole tensor."""
    return norm(v, g, None, Options("weight_norm", () if dim is None or dim == -1 else (dim,), 0.0))[0]


def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    padding_mask: Tensor | None = None,
    zero_padding: bool = False,
    activation: Activation = None,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
) -> Tensor:
    """Normalises each group of channels in each sample. The result keeps a channels-last layout.

    `padding_mask` has the input's shape without the channel axis, and true marks padding, which is left out of the
    statistics. With `zero_padding` the result is 0 there. `scale` and `shift` are [N, C], and make the result
    y · (1 + scale) + shift before the activation.
    """
    if scale is None and shift is None:
        options = _grouped("group_norm", input, (num_groups,), eps, activation, zero_padding)
        y = norm(input, weight, bias, options, None, padding_mask)[0]
        return y if options.silu else activated(y, activation)

    def along_input(name: str, factor: Tensor | None) -> Tensor | None:
        if factor is not None and factor.shape != input.shape[:2]:
            raise RuntimeError(
                f"group_norm: {name} has shape {list(factor.shape)}, but [samples, channels] is {list(input.shape[:2])}"
            )
        return None if factor is None else factor.reshape(*factor.shape, *[1] * (input.dim() - 2))

    wide = input.to(wide_dtype(input.dtype))
    y = group_norm(wide, num_groups, weight, bias, eps, padding_mask=padding_mask, zero_padding=zero_padding)
    y = activated(modulated(y, along_input("scale", scale), along_input("shift", shift)), activation)
    if padding_mask is not None and zero_padding:
        y = y.masked_fill(padding_mask.unsqueeze(1), 0)
    return y.to(input.dtype)


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    activation: Activation = None,
) -> Tensor:
    """Normalises each channel over the batch. With running statistics in the batch's place, it is PyTorch's."""
    if not training or not has_kernels(input, weight, bias, running_mean) or input.numel() == 0:
        y = F.batch_norm(input, running_mean, running_var, weight, bias, training, momentum, eps)
        return activated(y, activation)
    count = _checked_count("batch_norm", input, running_mean, running_var, weight, bias)
    options = _grouped("batch_norm", input, (), eps, activation, moments=running_mean is not None)
    results = norm(input, weight, bias, options)
    _track(running_mean, running_var, results, count, momentum)
    return results[0] if options.silu else activated(results[0], activation)


def instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Normalises each channel of each sample. With running statistics in the input's place, it is PyTorch's."""
    if not use_input_stats or not has_kernels(input, weight, bias, running_mean) or input.numel() == 0:
        return F.instance_norm(input, running_mean, running_var, weight, bias, use_input_stats, momentum, eps)
    count = _checked_count("instance_norm", input, running_mean, running_var, weight, bias)
    options = _grouped("group_norm", input, (input.shape[1],), eps, None, moments=running_mean is not None)
    results = norm(input, weight, bias, options)
    _track(running_mean, running_var, results, count, momentum)
    return results[0]


def _with_sum(residual: Tensor | None, results: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    if residual is None:
        raise TypeError("add_layer_norm or add_rms_norm: residual is None, but needs to be a tensor")
    return results[0], results[1]


def _grouped(
    kind: str,
    x: Tensor,
    sizes: Sequence[int],
    eps: float,
    activation: Activation,
    zero_padding: bool = False,
    moments: bool = False,
) -> Options:
    layout = torch.channels_last if x.dim() == 4 else torch.channels_last_3d
    is_last = x.dim() in (4, 5) and has_kernels(x, None, None) and x.is_contiguous(memory_format=layout)
    is_last = is_last and not x.is_contiguous()
    return Options(kind, sizes, eps, None, 0.0, False, is_last, zero_padding, activation == "silu", moments)


def _checked_count(
    kind: str, x: Tensor, mean: Tensor | None, variance: Tensor | None, weight: Tensor | None, bias: Tensor | None
) -> int:
    """The number of values that are normalised together."""
    if x.dim() < 2:
        raise ValueError(f"{kind}: x has shape {list(x.shape)}, but needs a batch axis and a channel axis")
    if (mean is None) != (variance is None):
        raise ValueError(f"{kind}: got one running statistic, but needs both or neither")
    for name, tensor in (("running_mean", mean), ("running_var", variance), ("weight", weight), ("bias", bias)):
        if tensor is not None and (tensor.shape != x.shape[1:2] or tensor.device != x.device):
            raise RuntimeError(
                f"{kind}: {name} is {list(tensor.shape)} on {tensor.device}, but needs [{x.shape[1]}] on {x.device}"
            )
    count = x.numel() // x.shape[1] // (1 if kind == "batch_norm" else x.shape[0])
    if count == 1:
        raise ValueError(f"{kind}: x has shape {list(x.shape)}, but training needs more than one value in a channel")
    return count


def _track(
    mean: Tensor | None, variance: Tensor | None, results: Sequence[Tensor], count: int, momentum: float
) -> None:
    if mean is None or variance is None:
        return
    for running, each in ((mean, results[1]), (variance, results[2] * (count / (count - 1)))):
        measured = each[0] if each.shape[0] == 1 else each.mean(0)
        # As in PyTorch, the update does not count as a change in place: an evaluation's backward pass may hold them.
        running.data.lerp_(measured.to(running.dtype), momentum)
