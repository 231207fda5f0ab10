"""LayerNorm and RMSNorm, with the steps that models put before and after them."""

from collections.abc import Sequence
from typing import Literal, TypedDict

import torch
import torch.nn.functional as F
from torch import Tensor

from ._formulas import Options, wide_dtype
from ._operator import norm

Activation = Literal["silu", "relu"] | None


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


def activated(y: Tensor, activation: Activation) -> Tensor:
    if activation not in (None, "silu", "relu"):
        raise ValueError(f"norma_torch: activation is {activation!r}, but needs to be None, 'silu' or 'relu'")
    return y if activation is None else F.silu(y) if activation == "silu" else F.relu(y)


def modulated(y: Tensor, scale: Tensor | None, shift: Tensor | None) -> Tensor:
    y = y if scale is None else y * (1 + scale.to(y.dtype))
    return y if shift is None else y + shift.to(y.dtype)


def in_kernel_dtypes(x: Tensor, out_dtype: torch.dtype, narrows: bool) -> tuple[Tensor, torch.dtype]:
    """The kernels take one dtype or, where it `narrows`, f32 with a 16-bit result. Other pairs run in a wider one."""
    if not x.is_floating_point() or not out_dtype.is_floating_point:
        return x, out_dtype  # which the kernels refuse
    common = torch.promote_types(x.dtype, out_dtype)
    return x.to(common), out_dtype if narrows and common is torch.float32 else common


def row_norm(
    kind: str,
    x: Tensor,
    residual: Tensor | None,
    shape: int | Sequence[int],
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float | None,
    weight_offset: float = 0.0,
    out_dtype: torch.dtype | None = None,
    memory_efficient: bool = False,
    **steps: object,
) -> Sequence[Tensor]:
    """y, and then the sum if there is a residual."""
    dtype = x.dtype
    sum_dtype = dtype if residual is None else residual.dtype
    if eps is None:
        eps = 2.0**-52 if sum_dtype is torch.float64 else 2.0**-23
    sizes = (
        shape if isinstance(shape, (tuple, list)) else (shape,) if isinstance(shape, (int, torch.SymInt)) else [*shape]
    )
    if not steps and sum_dtype is dtype and (out_dtype is None or out_dtype is dtype):
        return norm(x, weight, bias, Options(kind, sizes, eps, None, weight_offset, memory_efficient), residual)
    options = Options(kind, sizes, eps, out_dtype, weight_offset, memory_efficient)
    return _with_steps(x, residual, weight, bias, options, **steps)  # type: ignore[arg-type]


def _with_steps(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    options: Options,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    gate: Tensor | None = None,
    gate_first: bool = False,
    activation: Activation = None,
    branch_scale: Tensor | None = None,
    round_before_weight: bool = False,
    dim: int | None = None,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The norm writes the statistics' dtype and the steps work in it, so that the result is rounded once."""
    kind, out_dtype = options.kind, options.out_dtype or x.dtype
    for name, tensor in (("residual", residual), ("gate", gate)):
        if tensor is not None and tensor.shape != x.shape:
            raise RuntimeError(f"{kind}: {name} has shape {list(tensor.shape)}, but x's is {list(x.shape)}")
    for name, tensor in (("scale", scale), ("shift", shift), ("branch_scale", branch_scale)):
        if tensor is not None and (tensor.dim() != x.dim() or not _broadcasts_to(tensor, x.shape)):
            raise RuntimeError(
                f"{kind}: {name} has shape {list(tensor.shape)}, but needs x's {list(x.shape)}, "
                "with 1 on each axis that shares it"
            )
    for name, is_given, other, needed in (
        ("gate_first", gate_first, "a gate", gate),
        ("branch_scale", branch_scale is not None, "a residual", residual),
        ("cos", cos is not None, "sin", sin),
        ("sin", sin is not None, "cos", cos),
    ):
        if is_given and needed is None:
            raise RuntimeError(f"{kind}: got {name}, but that needs {other}")

    sum_dtype = x.dtype if residual is None else residual.dtype
    wide = wide_dtype(torch.promote_types(torch.promote_types(x.dtype, sum_dtype), out_dtype))
    total = x if branch_scale is None else x * branch_scale.to(wide)
    if residual is not None:
        total = (total + residual).to(sum_dtype)
    gate = None if gate is None else F.silu(gate.to(wide))
    rows = total * gate if gate is not None and gate_first else total
    rows = rows if dim is None else rows.movedim(dim, -1)

    is_last_step = (
        activation is None and scale is None and shift is None and cos is None and (gate is None or gate_first)
    )
    if round_before_weight and x.dtype is not wide:
        y = _in_dtype(rows, None, None, options, x.dtype)
        y = _affine(y, weight, bias, options, out_dtype if is_last_step else wide)
    else:
        y = _in_dtype(rows, weight, bias, options, out_dtype if is_last_step else wide)
    if dim is not None:
        y = y.movedim(-1, dim)
    y = activated(modulated(y, scale, shift), activation)
    if gate is not None and not gate_first:
        y = y * gate
    if cos is not None and sin is not None:
        y = _rotated(y, cos, sin, kind)
    y = y.to(out_dtype)
    return y.contiguous() if x.is_contiguous() else y, total


def _broadcasts_to(tensor: Tensor, shape: Sequence[int]) -> bool:
    pairs = zip(reversed(tensor.shape), reversed(shape), strict=False)
    return tensor.dim() <= len(shape) and all(size == 1 or size == whole for size, whole in pairs)


def _in_dtype(x: Tensor, weight: Tensor | None, bias: Tensor | None, options: Options, dtype: torch.dtype) -> Tensor:
    x, written = in_kernel_dtypes(x, dtype, narrows=True)
    kind, sizes, eps, _, weight_offset, memory_efficient = options[:6]
    return norm(x, weight, bias, Options(kind, sizes, eps, written, weight_offset, memory_efficient))[0].to(dtype)


def _affine(y: Tensor, weight: Tensor | None, bias: Tensor | None, options: Options, dtype: torch.dtype) -> Tensor:
    for name, parameter in (("weight", weight), ("bias", bias)):
        if parameter is not None and tuple(parameter.shape) != tuple(options.sizes):
            raise RuntimeError(
                f"{options.kind}: {name} has shape {list(parameter.shape)}, "
                f"but normalized_shape is {list(options.sizes)}"
            )
    if weight is not None and bias is None and options.weight_offset == 0 and weight.dtype is y.dtype is dtype:
        return y * weight  # which PyTorch rounds once
    y = y.to(wide_dtype(dtype))
    y = y if weight is None else y * (weight.to(y.dtype) + options.weight_offset)
    return y if bias is None else y + bias


def _rotated(y: Tensor, cos: Tensor, sin: Tensor, kind: str) -> Tensor:
    pairs = [*y.shape[:-1], y.shape[-1] // 2]
    if y.shape[-1] % 2 != 0 or not _broadcasts_to(cos, pairs) or not _broadcasts_to(sin, pairs):
        raise RuntimeError(
            f"{kind}: cos and sin have shapes {list(cos.shape)} and {list(sin.shape)}, but x of shape {list(y.shape)} "
            f"needs an even last size, and both to broadcast to {pairs}"
        )
    first, second = y.chunk(2, -1)
    return torch.cat((first * cos - second * sin, second * cos + first * sin), -1)
