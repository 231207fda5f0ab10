"""Loads the operators of operators.cpp, and gives them their shapes and their gradients.

`norma::norm_forward` returns y; then x + residual if it got a residual, or the mean and the variance if it was asked
for them; and last the statistics. `norma::norm_backward` returns those of dx, dweight and dbias that are needed.
Neither is differentiable. `norma::norm` is the forward pass with its gradient, and without the statistics.
"""

import math
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ._formulas import Options, formula, wide_dtype

torch.ops.load_library(Path(__file__).with_name("libnorma_torch.so"))
_Pass = Callable[..., list[Tensor]]
# These are what the operators' `__call__` would call, which saves a Python frame.
_forward: _Pass = torch.ops.norma.norm_forward.default._op
_backward: _Pass = torch.ops.norma.norm_backward.default._op

_MAX_RANK = 8
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_HAS_CUDA = torch.version.cuda is not None and torch._C._dispatch_has_kernel_for_dispatch_key(
    "norma::norm_forward", "CUDA"
)
if not _HAS_CUDA and torch.version.cuda is not None and torch.cuda.device_count() > 0:
    warnings.warn(
        "norma_torch was built without nvcc, so tensors on a GPU use PyTorch's norms; install it again with nvcc",
        stacklevel=1,
    )


def has_kernels(x: Tensor, weight: Tensor | None, bias: Tensor | None, other: Tensor | None = None) -> bool:
    """Whether the kernels take these tensors, and no transform that they lack is at work."""
    return (
        type(x) in _PLAIN_TYPES
        and (weight is None or type(weight) in _PLAIN_TYPES)
        and (bias is None or type(bias) in _PLAIN_TYPES)
        and (other is None or type(other) in _PLAIN_TYPES)
        and (_HAS_CUDA if x.is_cuda else x.is_cpu)
        and x.layout is torch.strided
        and not x.is_nested
        and x.dim() <= _MAX_RANK
        and forward_ad._current_level < 0
        and not torch._C._are_functorch_transforms_active()
        and not torch.jit.is_tracing()  # type: ignore[attr-defined]
    )


def norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    options: Options,
    residual: Tensor | None = None,
    padding_mask: Tensor | None = None,
) -> Sequence[Tensor]:
    """The operator's results, or the formula's y and sum. Only the operator gives moments."""
    if not has_kernels(x, weight, bias, padding_mask if residual is None else residual):
        x = x if residual is None else x + residual
        return formula(x, weight, bias, padding_mask, options), x
    if weight is not None and bias is not None and weight.dtype is not bias.dtype:
        common = torch.promote_types(weight.dtype, bias.dtype)
        weight, bias = weight.to(common), bias.to(common)
    if torch.compiler.is_compiling():
        return _differentiable(x, weight, bias, residual, padding_mask, *options)
    if torch.is_grad_enabled():
        return _apply(x, weight, bias, residual, padding_mask, options)
    return _forward(x, weight, bias, residual, padding_mask, *options)


class Norm(torch.autograd.Function):
    """The operator's gradient. An eager call comes straight here, and saves a round through the dispatcher."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        residual: Tensor | None,
        padding_mask: Tensor | None,
        options: Options,
    ) -> tuple[Tensor, ...]:
        results = _forward(x, weight, bias, residual, padding_mask, *options)
        stats, saved, stand_in = results.pop(), x if residual is None else results[1], None
        if options.moments:
            ctx.mark_non_differentiable(*results[1:])
        if options.memory_efficient:
            # Double backward needs a way to x's gradient. This result, which holds one element, passes its own on to x.
            saved, stand_in = results[0], x.new_zeros(()).expand(x.shape)
            results.append(stand_in)
        ctx.save_for_backward(saved, weight, bias, padding_mask, stats, stand_in)
        if len(results) > 1:
            ctx.set_materialize_grads(False)
        ctx.call = options, None if stand_in is None else x.dtype, residual is not None
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        options, x_dtype, adds = ctx.call
        needs_x, needs_weight, needs_bias, needs_residual = ctx.needs_input_grad[:4]
        dy, dsum = grads[0], grads[1] if adds else None
        if options.memory_efficient and grads[-1] is not None:
            dsum = grads[-1] if dsum is None else dsum + grads[-1]
        if dy is None:
            return dsum if needs_x else None, None, None, dsum if needs_residual else None, None, None

        saved, weight, bias, mask, stats, stand_in = ctx.saved_tensors
        needs = needs_x or needs_residual, needs_weight, needs_bias
        is_recorded = torch.is_grad_enabled()
        if is_recorded or _is_batched(dy):
            with torch.enable_grad():
                x = saved if stand_in is None else stand_in + _rebuilt_input(saved, weight, bias, stats, options)
                found = _formula_gradients(dy, (x, weight, bias), mask, needs, options, is_recorded)
            if needs[0] and dsum is not None:
                found[0] = found[0] + dsum
        else:
            found = _backward(dy, dsum, saved, weight, bias, mask, stats, x_dtype, *needs, *options)
        dbias = found.pop() if needs_bias else None
        dweight = found.pop() if needs_weight else None
        dx = found.pop() if found else None
        return dx if needs_x else None, dweight, dbias, dx if needs_residual else None, None, None


# Function.apply adds only what torch.func needs, which never gets here, and takes as long as the rest of a small call.
_apply: Callable[..., tuple[Tensor, ...]] = super(torch.autograd.Function, Norm).apply


def _is_batched(dy: Tensor) -> bool:
    """Whether one backward pass takes many gradients at once, as that of a vectorised Jacobian does."""
    return torch._C._functorch.is_legacy_batchedtensor(dy) or torch._C._are_functorch_transforms_active()


def _formula_gradients(
    dy: Tensor,
    tensors: tuple[Tensor, Tensor | None, Tensor | None],
    padding_mask: Tensor | None,
    needs: tuple[bool, bool, bool],
    options: Options,
    is_recorded: bool,
) -> list[Tensor]:
    # Each gets a node of its own. Otherwise, a weight that x depends on would have that path counted here too.
    x, weight, bias = (t if t is None else t.view_as(t) for t in tensors)
    assert x is not None
    inputs = [t for t, is_needed in zip((x, weight, bias), needs, strict=True) if is_needed and t is not None]
    # A result that depends on a batched dy could not be differentiated.
    y = formula(x, weight, bias, padding_mask, options._replace(out_dtype=dy.dtype), None if _is_batched(dy) else dy)
    return list(torch.autograd.grad(y, inputs, dy, create_graph=is_recorded))


@torch.no_grad()
def _rebuilt_input(y: Tensor, weight: Tensor | None, bias: Tensor | None, stats: Tensor, options: Options) -> Tensor:
    """An input with this result and these statistics, as core/norm/composed.cpp makes it."""
    normalised = y.to(wide_dtype(y.dtype))
    if bias is not None:
        normalised = normalised - bias
    if weight is not None:
        scale = weight.to(normalised.dtype) + options.weight_offset
        if not scale.all():
            raise RuntimeError(
                f"{options.kind}: weight + weight_offset has a zero, but the backward pass of memory_efficient divides "
                "by it; turn memory_efficient off"
            )
        normalised = normalised / scale
    if y.numel() == 0:
        return normalised
    # A row's first statistic is r. It is negative if the row's squares are out of range.
    r = stats.view(normalised.dtype)[:: _statistics_of_group(options, False)]
    r = r.reshape(*y.shape[: y.dim() - len(options.sizes)], *[1] * len(options.sizes))
    return (normalised / r).masked_fill(r == 0, 0).masked_fill(r < 0, math.nan)


def _statistics_of_group(options: Options, is_masked: bool) -> int:
    """`stat_fields` of core/backend/norm.hpp."""
    return 3 + is_masked if options.kind in ("layer_norm", "group_norm", "batch_norm") else 1


def _group_counts(x: Tensor, options: Options) -> tuple[int, int]:
    """The samples, and the groups of each."""
    kind, sizes = options.kind, options.sizes
    if kind in ("layer_norm", "rms_norm"):
        return math.prod(x.shape[: x.dim() - len(sizes)]), 1
    if kind in ("l2_norm", "normalize"):
        return math.prod(size for axis, size in enumerate(x.shape) if axis != sizes[0] % x.dim()), 1
    if kind == "weight_norm":
        return 1, x.shape[sizes[0]] if sizes else 1
    return (x.shape[0], sizes[0]) if kind == "group_norm" else (1, x.shape[1])


def _empty_like(x: Tensor, dtype: torch.dtype, options: Options) -> Tensor:
    order = [0, *range(2, x.dim()), 1] if options.channels_last else list(range(x.dim()))
    return torch.empty_permuted(x.shape, order, dtype=dtype, device=x.device)


def _fake_forward(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    padding_mask: Tensor | None,
    *fields: Any,
) -> list[Tensor]:
    options, wide = Options(*fields), wide_dtype(x.dtype)
    # One tensor on the meta device brings a real call here.
    for name, tensor in (("weight", weight), ("bias", bias), ("residual", residual), ("padding_mask", padding_mask)):
        if tensor is not None and tensor.device != x.device:
            raise RuntimeError(f"{options.kind}: {name} is on {tensor.device}, but needs to be on {x.device} with x")
    results = [_empty_like(x, options.out_dtype or x.dtype, options)]
    if residual is not None:
        results.append(_empty_like(x, x.dtype, options))
    samples, groups = _group_counts(x, options)
    if options.moments:
        results += [x.new_empty(samples, groups, dtype=wide) for _ in ("mean", "variance")]
    count = 0 if x.numel() == 0 else samples * groups * _statistics_of_group(options, padding_mask is not None)
    return [*results, x.new_empty(count * wide.itemsize, dtype=torch.uint8)]


def _fake_backward(
    dy: Tensor,
    dsum: Tensor | None,
    saved: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    padding_mask: Tensor | None,
    stats: Tensor,
    x_dtype: torch.dtype | None,
    needs_dx: bool,
    needs_dweight: bool,
    needs_dbias: bool,
    *fields: Any,
) -> list[Tensor]:
    dx = [_empty_like(saved, x_dtype or saved.dtype, Options(*fields))] if needs_dx else []
    parameters = ((weight, needs_dweight), (bias, needs_dbias))
    return dx + [p.new_empty(p.shape) for p, is_needed in parameters if is_needed and p is not None]


def _with_autograd(*arguments: Any) -> list[Tensor]:
    options = Options(*arguments[5:])
    results = list(Norm.apply(*arguments[:5], options))
    return results[:-1] if options.memory_efficient else results


_library = torch.library.Library("norma", "FRAGMENT")
_schema = str(torch.ops.norma.norm_forward.default._schema)
_library.define(_schema.replace("norma::norm_forward", "norm"), tags=torch.Tag.pt2_compliant_tag)
_library.impl("norm", _with_autograd, "CompositeImplicitAutograd")
torch.library.register_fake("norma::norm_forward", _fake_forward, lib=_library)
torch.library.register_fake("norma::norm_backward", _fake_backward, lib=_library)
_differentiable: _Pass = torch.ops.norma.norm.default
