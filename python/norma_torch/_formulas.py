"""What the kernels compute, in PyTorch's operations: for double backward, and for tensors that the kernels lack."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Options(NamedTuple):
    """All that states a norm but its tensors, in the order of the operators' arguments."""

    # layer_norm, rms_norm, l2_norm, normalize, weight_norm, group_norm or batch_norm.
    kind: str
    # The normalized shape; or [dim], which is empty for a weight norm of the whole tensor; or [groups].
    sizes: Sequence[int]
    eps: float
    # By default x's. The dispatcher takes None faster than a dtype.
    out_dtype: torch.dtype | None = None
    weight_offset: float = 0.0
    memory_efficient: bool = False
    # Whether the kernels take x, and give y, with axis 1 innermost in memory.
    channels_last: bool = False
    zero_padding: bool = False
    silu: bool = False
    # Whether a group norm or a batch norm also returns its mean and its biased variance, as [samples, groups].
    moments: bool = False


def wide_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype of the statistics, and of all arithmetic."""
    return torch.promote_types(dtype, torch.float32)


def formula(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    padding_mask: Tensor | None,
    options: Options,
    dy: Tensor | None = None,
) -> Tensor:
    """The norm's result y. Where `dy`, the gradient that y will get, is zero, padding changes no gradient."""
    kind, sizes, eps = options.kind, list(options.sizes), options.eps
    wide, out_dtype = wide_dtype(x.dtype), options.out_dtype or x.dtype
    x = x.to(wide)
    weight = None if weight is None else weight.to(wide) + options.weight_offset
    bias = None if bias is None else bias.to(wide)
    if kind == "layer_norm":
        y = F.layer_norm(x, sizes, weight, bias, eps)
    elif kind == "rms_norm":
        y = F.rms_norm(x, sizes, weight, eps)
    elif kind == "l2_norm":
        y = x * _rsqrt_or_zero(x.square().sum(sizes[0], keepdim=True) + eps)
    elif kind == "normalize":
        y = F.normalize(x, 2.0, sizes[0], eps)
    elif kind == "weight_norm":
        assert weight is not None
        others = [axis for axis in range(x.dim()) if not sizes or axis != sizes[0] % x.dim()]
        r = _rsqrt_or_zero(x.square().sum(others, keepdim=True) if others else x.square())
        y = x * (r * weight.reshape(r.shape))
    else:
        y = _grouped(x, weight, bias, padding_mask, options, dy)
    return y.to(out_dtype)


def _rsqrt_or_zero(square: Tensor) -> Tensor:
    is_zero = square == 0
    return square.masked_fill(is_zero, 1).rsqrt().masked_fill(is_zero, 0)


def _grouped(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, mask: Tensor | None, options: Options, dy: Tensor | None
) -> Tensor:
    if options.kind == "batch_norm":
        y = torch.batch_norm(x, None, None, None, None, True, 0.0, options.eps, False)
    elif mask is None:
        y = torch.group_norm(x.contiguous(), options.sizes[0], eps=options.eps)
    else:
        y = _masked_groups(x, mask.unsqueeze(1), options, dy)

    def along_x(parameter: Tensor) -> Tensor:
        return parameter.reshape(-1, *[1] * (x.dim() - 2))

    y = y if weight is None else y * along_x(weight)
    y = y if bias is None else y + along_x(bias)
    y = F.silu(y) if options.silu else y
    return y.masked_fill(mask.unsqueeze(1), 0) if mask is not None and options.zero_padding else y


def _masked_groups(x: Tensor, padding: Tensor, options: Options, dy: Tensor | None) -> Tensor:
    shape = (x.shape[0], options.sizes[0], x.shape[1:].numel() // options.sizes[0])
    padding = padding.expand_as(x).reshape(shape)
    count = (~padding).sum(-1, keepdim=True)

    def average(values: Tensor) -> Tensor:
        return values.masked_fill(padding, 0).sum(-1, keepdim=True) / count.clamp(min=1)

    deviations = x.reshape(shape).masked_fill(padding if options.zero_padding else count == 0, 0)
    deviations = deviations - average(deviations)
    variance = average(deviations.masked_fill(padding, 0).square())
    r = _rsqrt_or_zero(variance + options.eps)
    if dy is not None:
        # Padding of a usual size stays, as in core/norm/composed.cpp.
        is_usual = (deviations * r).abs() < 2**20
        deviations = deviations.masked_fill(padding & (dy.reshape(shape) == 0) & ~is_usual, 0)
    return (deviations * r).reshape(x.shape)
