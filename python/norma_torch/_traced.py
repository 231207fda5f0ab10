"""The `forward` of a class that spells out a norm. It is traced once for each kind of call, and runs as one kernel."""

import functools
import inspect
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.utils._python_dispatch import _disable_current_modes

from ._drop_in import read_dtype
from ._fusion import Deferred, Use, plain_forward
from ._operator import _C, has_kernels
from ._recipe import Recipe, Unproven
from ._trace import Trace, is_constant

_MOST_KINDS = 256  # of calls, for a class


class _Plan(NamedTuple):
    recipe: Recipe
    sizes: tuple[int, ...]
    dtype: torch.dtype
    options: dict[str, Any]
    globals: list[tuple[dict[str, Any], str, Any]]  # with the values that it holds for
    operations: int  # that it takes the place of


def _kind_of(value: Any) -> Any:
    """All that a trace can learn of an attribute."""
    if isinstance(value, Tensor):
        return type(value), value.dtype, value.shape
    if isinstance(value, nn.Module):
        return plain_forward(value), getattr(value, "inplace", None)
    return (type(value), tuple(value) if isinstance(value, list) else value) if is_constant(value) else type(value)


class Traced:
    def __init__(self, cls: Any) -> None:
        self.cls = cls
        self.attributes: tuple[str, ...] = ()  # that any trace has read
        self.plans: dict[Any, _Plan | str] = {}  # or the reason why there is none

    def why_not(self, module: nn.Module) -> str | None:
        """Tries inputs of the usual shapes, and returns the reason if none gives a norm of several operations."""
        weight = next(module.parameters(), torch.empty(8, device="meta"))
        width, own_shape = weight.numel(), getattr(module, "normalized_shape", None)
        shapes = (
            [own_shape] if isinstance(own_shape, (tuple, list)) and all(type(size) is int for size in own_shape) else []
        )
        shapes += [(width,), (width, 3, 5), (width, 3), (width, 3, 5, 7)]
        parameters = [*inspect.signature(self.cls.forward).parameters.values()][1:]
        count = max(1, sum(p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD for p in parameters))
        reasons = []
        for shape in shapes:
            x = torch.empty(2, *shape, dtype=weight.dtype if weight.itemsize == 2 else torch.float32, device="meta")
            if not isinstance(plan := self._plan(module, (x,) * count, {}), str):
                return None if plan.operations > 1 else "is one call"
            reasons.append(plan)
        return reasons[0]

    def start(self, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if is_compiling() or not args or type(args[0]) is not Tensor:
            return self.cls.forward(module, *args, **kwargs)
        return Deferred(self._run, module, args, kwargs)

    def _run(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], use: Use) -> Any:
        plan = self._plan(module, args, kwargs)
        y = None
        if not isinstance(plan, str) and all(space.get(name) is value for space, name, value in plan.globals):
            y = _normalise(
                plan, module, [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)], use
            )
        return use.activated(self.cls.forward(module, *args, **kwargs) if y is None else y)

    def _plan(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Plan | str:
        inputs = (*args, *kwargs.values())
        device = args[0].device
        key = (
            device,
            torch._C._is_any_autocast_enabled()
            and [torch.is_autocast_enabled(d) and torch.get_autocast_dtype(d) for d in ("cpu", "cuda")][
                args[0].is_cuda
            ],
            *kwargs,
            *[(value.dtype, value.dim()) if isinstance(value, Tensor) else _kind_of(value) for value in inputs],
        )
        if (plan := self.plans.get((key, self._state(module)))) is not None:
            return plan
        if len(self.plans) >= _MOST_KINDS:
            return "is called in too many ways"
        tensors = [*filter(torch.is_tensor, inputs), *module.parameters(), *module.buffers()]
        if device.type != "meta" and not has_kernels(*tensors):
            return "gets tensors that the kernels lack"
        trace = Trace(module, lambda t: torch.empty_like(t, device="meta") if device.type == "meta" else t.detach())
        try:
            with _disable_current_modes():
                plan = _checked(trace, *trace.run(self.cls, args, kwargs), args[0])
        except Unproven as reason:
            plan = str(reason)
        self.attributes = tuple(dict.fromkeys((*self.attributes, *trace.attributes)))
        self.plans[key, self._state(module)] = plan
        return plan

    def _state(self, module: nn.Module) -> tuple[Any, ...]:
        return tuple([_kind_of(getattr(module, name, ...)) for name in self.attributes])


@functools.cache
def traced(cls: Any) -> Traced:
    return Traced(cls)


def _checked(trace: Trace, recipe: Recipe, result: Tensor, x: Tensor) -> _Plan:
    axes, rank = recipe.axes, x.dim()
    sizes = tuple(x.shape[axis] for axis in axes)
    is_last = axes == tuple(range(rank - len(axes), rank))
    if not axes or len(axes) > 1 and (not is_last or recipe.kind == "l2_norm"):
        raise Unproven("reduces several axes that are not the last")
    along_axes = tuple(x.shape[axis] if axis in axes else 1 for axis in range(rank))
    for parameter in (recipe.weight, recipe.bias):
        if parameter is not None and (1,) * (rank - len(parameter[2])) + parameter[2] != along_axes:
            raise Unproven("has a parameter that does not lie along the axes that it reduces")
    options: dict[str, Any] = {"weight_offset": recipe.weight_offset, "gate_first": recipe.gate == "first"}
    is_visible = recipe.weight is not None or result.dtype is not recipe.rounded
    # The kernels of a GPU round only in a plain RMSNorm. Any other norm is faster, and more accurate, without.
    if recipe.rounded is not None and is_visible and recipe.kind == "rms_norm" and recipe.gate is None:
        if recipe.rounded is not x.dtype:
            raise Unproven("rounds to another dtype than its input's")
        options["round_before_weight"] = True
    return _Plan(recipe, sizes, result.dtype, {k: v for k, v in options.items() if v}, trace.globals, trace.operations)


def _normalise(plan: _Plan, module: nn.Module, tensors: list[Tensor], use: Use) -> Any:
    """None if the kernels cannot give the result, with the strides that element-wise operations would."""
    recipe, x = plan.recipe, tensors[0]
    gate, rank = tensors[1] if recipe.gate else None, x.dim()
    order, axes = None, recipe.axes
    takes_any_strides = recipe.is_function and recipe.kind == "layer_norm" and gate is None
    if not takes_any_strides and not (x.is_contiguous() and (gate is None or gate.is_contiguous())):
        if recipe.is_function:
            return None
        order = _order_in_memory(x)
        if (
            order is None
            or len(axes) > 1
            and order != sorted(order)
            or gate is not None
            and _order_in_memory(gate) != order
        ):
            return None
        x, gate = x.permute(order), None if gate is None else gate.permute(order)
        axes = tuple(map(order.index, axes))
    parameters = [None if p is None else getattr(module, p[1]) for p in (recipe.weight, recipe.bias)]
    weight, bias = (p if p is None or p.shape == plan.sizes else p.reshape(plan.sizes) for p in parameters)
    dim = axes[0] if axes[-1] != rank - 1 or recipe.kind == "l2_norm" else None
    dtype = read_dtype(x, use, plan.dtype) if use.layer is not None else plan.dtype
    call = recipe.kind, plan.sizes, recipe.eps, x, None, weight, bias
    y = _C.try_norm(*call, gate=gate, dim=dim, out_dtype=dtype, **plan.options)
    return y if y is None or order is None else y.permute([order.index(axis) for axis in range(rank)])


def _order_in_memory(x: Tensor) -> list[int] | None:
    strides = x.stride()
    return None if 0 in strides else sorted(range(len(strides)), key=lambda axis: -strides[axis])
