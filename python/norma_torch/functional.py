"""The norms as functions. They take the arguments of `torch.nn.functional`'s, and Norma's options as keywords."""

from collections.abc import Sequence
from typing import Any, TypedDict

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_compiling
from typing_extensions import Unpack

from ._formulas import Activation, activated, wide_dtype
from ._operator import _C, has_kernels, norm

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


class RowOptions(TypedDict, total=False):
    """The keywords of LayerNorm and RMSNorm. They mean what the fields of C++'s `RowNormOptions` do."""

    weight_offset: float
    out_dtype: torch.dtype | None
    memory_efficient: bool
    scale: Tensor | None
    shift: Tensor | None
    gate: Tensor | None
    gate_first: bool
    activation: Activation
    branch_scale: Tensor | None
    round_before_weight: bool
    dim: int | None
    cos: Tensor | None
    sin: Tensor | None


def layer_norm(
    input: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    **options: Unpack[RowOptions],
) -> Tensor:
    """(x − mean) / sqrt(var + eps) · weight + bias, over the last axes."""
    y: Tensor = _row_norm("layer_norm", input, None, normalized_shape, weight, bias, eps, options)
    return y


def rms_norm(
    input: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    **options: Unpack[RowOptions],
) -> Tensor:
    """x / sqrt(mean(x²) + eps) · weight, over the last axes. The default eps is 2⁻²³, or 2⁻⁵² for f64."""
    y: Tensor = _row_norm("rms_norm", input, None, normalized_shape, weight, None, eps, options)
    return y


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
    y, total = _row_norm("layer_norm", input, _required(residual), normalized_shape, weight, bias, eps, options)
    return y, total


def add_rms_norm(
    input: Tensor,
    residual: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    **options: Unpack[RowOptions],
) -> tuple[Tensor, Tensor]:
    """The `rms_norm` of input + residual, and that sum in the residual's dtype."""
    y, total = _row_norm("rms_norm", input, _required(residual), normalized_shape, weight, None, eps, options)
    return y, total


def l2_norm(input: Tensor, dim: int = -1, eps: float = 1e-6, *, out_dtype: torch.dtype | None = None) -> Tensor:
    """x / sqrt(Σx² + eps), where the sum runs along `dim`."""
    y: Tensor = norm("l2_norm", (), eps, input, dim=dim, out_dtype=out_dtype)
    return y


def normalize(input: Tensor, p: float = 2.0, dim: int | Sequence[int] = 1, eps: float = 1e-12) -> Tensor:
    """x / max(‖x‖, eps). The kernels take p = 2 along one axis of real numbers, and PyTorch the rest."""
    if p != 2 or not isinstance(dim, int) or input.dim() == 0 or input.is_complex():
        return F.normalize(input, p, dim, eps)  # type: ignore[arg-type]
    y: Tensor = norm("normalize", (), eps, input, dim=dim)
    return y


def weight_norm(v: Tensor, g: Tensor, dim: int | None = 0) -> Tensor:
    """g · v / ‖v‖, with one norm for each index of `dim`. As in PyTorch, -1 and None mean one for the whole tensor."""
    w: Tensor = norm("weight_norm", (), 0.0, v, None, g, dim=None if dim == -1 else dim)
    return w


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
    steps = {"padding_mask": padding_mask, "zero_padding": zero_padding, "scale": scale, "shift": shift}
    y: Tensor = norm("group_norm", (num_groups,), eps, input, None, weight, bias, activation=activation, **steps)
    return y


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
    return _batch_norm(input, running_mean, running_var, weight, bias, training, momentum, eps, activation, None)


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
    _check_tracking("instance_norm", input, running_mean, running_var, input.shape[2:].numel())
    y: Tensor = norm("group_norm", input.shape[1:2], eps, input, None, weight, bias)
    _track(running_mean, running_var, input, list(range(2, input.dim())), momentum)
    return y


def _row_norm(
    kind: str,
    x: Tensor,
    residual: Tensor | None,
    shape: int | Sequence[int],
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float | None,
    options: RowOptions,
) -> Any:
    if options.get("memory_efficient"):
        # The backward pass of a step needs the norm's input.
        steps = [
            value for name, value in options.items() if name not in ("weight_offset", "out_dtype", "memory_efficient")
        ]
        options["memory_efficient"] = all(value is None or value is False for value in steps)
    if (factor := options.get("branch_scale")) is not None and factor.dim() == 1:
        axis = -1 if (dim := options.get("dim")) is None else dim
        options["branch_scale"] = factor.reshape([-1 if each == axis % x.dim() else 1 for each in range(x.dim())])
    sizes = (
        shape if isinstance(shape, (tuple, list)) else (shape,) if isinstance(shape, (int, torch.SymInt)) else [*shape]
    )
    return norm(kind, sizes, eps, x, residual, weight, bias, **options)


def _required(residual: Tensor | None) -> Tensor:
    if residual is None:
        raise TypeError("add_layer_norm or add_rms_norm: residual is None, but needs to be a tensor")
    return residual


def _batch_norm(
    x: Tensor,
    mean: Tensor | None,
    variance: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
    activation: Activation,
    counter: Tensor | None,
) -> Tensor:
    """It adds 1 to the counter."""
    call = ("batch_norm", (), eps, x, None, weight, bias)
    if training and not is_compiling() and mean is not None and mean.itemsize > 2 and x.numel() > 0:
        state = {"running_mean": mean, "running_var": variance, "counter": counter, "momentum": momentum}
        tracked: Tensor | None = _C.try_norm(*call, activation=activation, **state)
        if tracked is not None:
            return tracked
    if counter is not None:
        counter.add_(1)
    if not training or not has_kernels(x, weight, bias, mean) or x.numel() == 0:
        return activated(F.batch_norm(x, mean, variance, weight, bias, training, momentum, eps), activation)
    _check_tracking("batch_norm", x, mean, variance, x.shape[:1].numel() * x.shape[2:].numel())
    y: Tensor = norm(*call, activation=activation)
    _track(mean, variance, x, [0, *range(2, x.dim())], momentum)
    return y


def _check_tracking(kind: str, x: Tensor, mean: Tensor | None, variance: Tensor | None, count: int) -> None:
    """`count` values are normalised together."""
    if x.dim() < 2:
        raise ValueError(f"{kind}: x has shape {list(x.shape)}, but needs a batch axis and a channel axis")
    if (mean is None) != (variance is None):
        raise ValueError(f"{kind}: got one running statistic, but needs both or neither")
    for name, tensor in (("running_mean", mean), ("running_var", variance)):
        if tensor is not None and (tensor.shape != x.shape[1:2] or tensor.device != x.device):
            raise RuntimeError(
                f"{kind}: {name} is {list(tensor.shape)} on {tensor.device}, but needs [{x.shape[1]}] on {x.device}"
            )
    if count == 1:
        raise ValueError(f"{kind}: x has shape {list(x.shape)}, but training needs more than one value in a channel")


def _track(mean: Tensor | None, variance: Tensor | None, x: Tensor, axes: list[int], momentum: float) -> None:
    """Updates the running statistics where the kernel does not."""
    if mean is None or variance is None:
        return
    moments = torch.var_mean(x.detach().to(wide_dtype(x.dtype)), axes)
    for running, each in zip((variance, mean), moments, strict=True):
        measured = each if each.dim() == 1 else each.mean(0)
        # As in PyTorch, the update does not count as a change in place: an evaluation's backward pass may hold them.
        running.data.copy_(running.to(wide_dtype(running.dtype)) * (1 - momentum) + measured * momentum)
