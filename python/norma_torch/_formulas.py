"""What the kernels compute, in plain operations: for higher derivatives, and for tensors that the kernels lack.

PyTorch's own norms would not do, since their third derivatives are wrong.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

Activation = Literal["silu", "relu"] | None
# The tensors that get a gradient, in the order of C++'s `Role`.
ROLES = ("x", "residual", "weight", "bias", "scale", "shift", "branch_scale", "gate")


def wide_dtype(*dtypes: torch.dtype) -> torch.dtype:
    """The dtype of the statistics, and of all arithmetic."""
    return functools.reduce(torch.promote_types, dtypes, torch.float32)


def activated(y: Tensor, activation: Activation, inplace: bool = False) -> Tensor:
    if activation not in (None, "silu", "relu"):
        raise ValueError(f"norma_torch: activation is {activation!r}, but needs to be None, 'silu' or 'relu'")
    return y if activation is None else F.silu(y, inplace) if activation == "silu" else F.relu(y, inplace)


def formula(
    kind: str,
    sizes: Sequence[int],
    eps: float | None,
    x: Tensor,
    residual: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    branch_scale: Tensor | None = None,
    gate: Tensor | None = None,
    padding_mask: Tensor | None = None,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    activation: Activation = None,
    weight_offset: float = 0.0,
    memory_efficient: bool = False,
    gate_first: bool = False,
    round_before_weight: bool = False,
    dim: int | None = None,
    zero_padding: bool = False,
    dy: Tensor | None = None,
) -> Any:
    """y, or y and the sum. Where `dy`, the gradient that y will get, is zero, padding changes no gradient."""
    sum_dtype, out_dtype = (x if residual is None else residual).dtype, out_dtype or x.dtype
    wide = wide_dtype(x.dtype, sum_dtype, out_dtype)
    if eps is None:
        eps = 1e-5 if kind == "layer_norm" else torch.finfo(wide_dtype(sum_dtype)).eps
    total = x if branch_scale is None else x * branch_scale.to(wide)
    total = total if residual is None else (total + residual).to(sum_dtype)
    y, gate = total.to(wide), None if gate is None else F.silu(gate.to(wide))
    y = y * gate if gate is not None and gate_first else y
    if kind == "layer_norm" and x.is_nested and weight is not None and bias is not None:
        # A nested tensor has few operations.
        y, weight, bias = F.layer_norm(y, sizes, weight.to(wide) + weight_offset, bias.to(wide), eps), None, None
    else:
        y = _normalised(kind, sizes, eps, y, dim, padding_mask, zero_padding, dy)
    y = y.to(x.dtype).to(wide) if round_before_weight else y

    is_grouped = kind in ("group_norm", "batch_norm")
    axis = 1 if is_grouped else dim

    def along_x(parameter: Tensor) -> Tensor:
        return (parameter if axis is None else parameter.reshape(-1, *[1] * (x.dim() - 1 - axis % x.dim()))).to(wide)

    def shared(factor: Tensor) -> Tensor:
        return (factor.reshape(*factor.shape, *[1] * (x.dim() - 2)) if is_grouped else factor).to(wide)

    y = y if weight is None else y * (along_x(weight) + weight_offset)
    y = y if bias is None else y + along_x(bias)
    y = y if scale is None else y * (1 + shared(scale))
    y = activated(y if shift is None else y + shared(shift), activation)
    y = y * gate if gate is not None and not gate_first else y
    if cos is not None and sin is not None:
        first, second = y.chunk(2, -1)
        y = torch.cat((first * cos - second * sin, second * cos + first * sin), -1)
    if padding_mask is not None and zero_padding:
        y = y.masked_fill(padding_mask.unsqueeze(1), 0)
    return y.to(out_dtype) if residual is None else (y.to(out_dtype), total)


def _normalised(
    kind: str,
    sizes: Sequence[int],
    eps: float,
    x: Tensor,
    dim: int | None,
    padding_mask: Tensor | None,
    zero_padding: bool,
    dy: Tensor | None,
) -> Tensor:
    if kind == "normalize":
        return F.normalize(x, 2.0, -1 if dim is None else dim, eps)
    if kind == "group_norm":
        groups = x.reshape(x.shape[0], sizes[0], x.shape[1:].numel() // sizes[0])
        if padding_mask is None:
            return _normalised("layer_norm", groups.shape[2:], eps, groups, None, None, False, None).reshape(x.shape)
        padding = padding_mask.unsqueeze(1).expand_as(x).reshape(groups.shape)
        return _masked(groups, padding, eps, zero_padding, dy).reshape(x.shape)
    if kind in ("batch_norm", "weight_norm"):
        kept = 1 if kind == "batch_norm" else dim
        axes = [axis for axis in range(x.dim()) if kept is None or axis != kept % x.dim()]
    else:
        axes = list(range(-len(sizes), 0)) if dim is None else [dim]
        if sizes and [x.shape[axis] for axis in axes] != list(sizes):
            raise RuntimeError(f"{kind}: normalized_shape is {list(sizes)}, but x has shape {list(x.shape)}")
    if kind in ("l2_norm", "weight_norm"):
        return x * _rsqrt_or_zero((x.square().sum(axes, keepdim=True) if axes else x.square()) + eps)
    if kind != "rms_norm":
        # The second mean removes the rounding error of the first, and brings the gradient.
        x = x - x.detach().mean(axes, keepdim=True)
        x = x - x.mean(axes, keepdim=True)
    return x * _rsqrt_or_zero(x.square().mean(axes, keepdim=True) + eps)


def _rsqrt_or_zero(square: Tensor) -> Tensor:
    is_zero = square == 0
    return square.masked_fill(is_zero, 1).rsqrt().masked_fill(is_zero, 0)


def _masked(groups: Tensor, padding: Tensor, eps: float, zero_padding: bool, dy: Tensor | None) -> Tensor:
    count = (~padding).sum(-1, keepdim=True)

    def average(values: Tensor) -> Tensor:
        return values.masked_fill(padding, 0).sum(-1, keepdim=True) / count.clamp(min=1)

    deviations = groups.masked_fill(padding if zero_padding else count == 0, 0)
    deviations = deviations - average(deviations)
    r = _rsqrt_or_zero(average(deviations.masked_fill(padding, 0).square()) + eps)
    if dy is not None:
        # Padding of a usual size stays, as in core/norm/composed.cpp.
        is_usual = (deviations * r).abs() < 2**20
        deviations = deviations.masked_fill(padding & (dy.reshape(groups.shape) == 0) & ~is_usual, 0)
    return deviations * r


def gradients(
    dy: Tensor,
    dsum: Tensor | None,
    source: Tensor,
    stats: Tensor,
    stand_in: Tensor | None,
    needs: int,
    call: dict[str, Any],
) -> list[Tensor]:
    """What `norma::norm_backward` returns, for a pass that is recorded or that takes many gradients at once."""
    is_recorded, wanted = torch.is_grad_enabled(), [role for bit, role in enumerate(ROLES) if needs >> bit & 1]
    branch, branch_scale = call["x"], call["branch_scale"]
    of_sum = [role for role in wanted if role in ("x", "residual", "branch_scale")]
    others = [role for role in wanted if role not in of_sum]
    with torch.enable_grad():
        call["x"] = source if stand_in is None else stand_in + _rebuilt_input(source, stats, call)
        # Each gets a node of its own. Otherwise, a weight that x depends on would have that path counted here too.
        inputs = {role: call[role].view_as(call[role]) for role in others + ["x"] * bool(of_sum)}
        # A result that depends on a batched dy could not be differentiated.
        is_batched = torch._C._functorch.is_legacy_batchedtensor(dy) or torch._C._are_functorch_transforms_active()
        call.update(inputs, residual=None, branch_scale=None, round_before_weight=False, out_dtype=dy.dtype)
        y = formula(**call, dy=None if is_batched else dy)
        found = dict(zip(inputs, torch.autograd.grad(y, [*inputs.values()], dy, create_graph=is_recorded), strict=True))
    if of_sum:
        found["residual"] = found["x"] = total = found["x"] if dsum is None else found["x"] + dsum
        if branch_scale is not None:
            total = total.to(wide_dtype(total.dtype))
            found["x"], found["branch_scale"] = total * branch_scale, (total * branch).sum_to_size(branch_scale.shape)
    return [found[role] for role in wanted]


@torch.no_grad()
def _rebuilt_input(y: Tensor, stats: Tensor, call: dict[str, Any]) -> Tensor:
    """An input with this result and these statistics, as core/norm/composed.cpp makes it."""
    if y.numel() == 0:
        return y.detach()
    rows = y.shape[: y.dim() - len(call["sizes"])]
    fields = stats.view(rows.numel(), 3 if call["kind"] == "layer_norm" else 1, -1)
    # A row's first statistic is r. It is negative if the row's squares are out of range.
    r = fields.view(torch.float64 if fields.shape[2] == 8 else torch.float32)[:, 0]
    r = r.reshape(*rows, *[1] * len(call["sizes"]))
    normalised = y.to(r.dtype) if call["bias"] is None else y.to(r.dtype) - call["bias"]
    if call["weight"] is not None:
        scale = call["weight"].to(r.dtype) + call["weight_offset"]
        if not scale.all():
            raise RuntimeError(
                f"{call['kind']}: weight + weight_offset has a zero, but the backward pass of memory_efficient divides "
                "by it; turn memory_efficient off"
            )
        normalised = normalised / scale
    return (normalised / r).masked_fill(r == 0, 0).masked_fill(r < 0, math.nan)
