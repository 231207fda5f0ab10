"""Runs a module's `forward` on stand-ins for its tensors, which note what it computes and refuse anything else."""

import builtins
import dis
import inspect
import itertools
import math
import operator
import re
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from . import _recipe
from ._fusion import plain_forward
from ._recipe import Recipe, Unproven, add, power, product

_CONSTANTS = (bool, int, float, str, types.NoneType, torch.dtype)
_BUILTINS = {"super", "len", "tuple", "list", "range", "hasattr", "getattr", "int", "float", "reversed"}
_LIBRARIES = (torch, nn, nn.functional, math)
# PyTorch's questions about its state, but for those whose answer is the same in each call of one kind.
_STATE = re.compile(r"item|(is|get)_(?!scripting|tracing|compiling|cuda|autocast).*")
_CASTS = ("to", "type", "type_as", "float", "double", "half", "bfloat16")
_VIEWS = ("view", "reshape", "unsqueeze", "getitem")
_PASSED_ON = (nn.Identity.forward, nn.SiLU.forward)


def is_constant(value: Any) -> bool:
    return isinstance(value, _CONSTANTS) or (isinstance(value, (tuple, list)) and all(map(is_constant, value)))


def _is_class_or_table(value: Any) -> bool:
    """A table has classes, each alone or with its arguments, as Transformers' table of activations does."""
    entries = value.values() if isinstance(value, dict) and value else [value]
    return all(isinstance(entry[0] if isinstance(entry, tuple) else entry, type) for entry in entries)


class Trace:
    """One run. It notes all that the result depends on, beside the tensors' values and the sizes of x."""

    def __init__(self, module: nn.Module, example_of: Callable[[Tensor], Tensor]) -> None:
        self.module, self.example_of = module, example_of
        self.attributes: list[str] = []
        self.globals: list[tuple[dict[str, Any], str, Any]] = []
        self.axes_seen: set[int] = set()
        self.operations = 0
        self._checked: set[Any] = set()

    def run(self, cls: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Recipe, Tensor]:
        """The norm that `cls.forward` computes, and its result for the examples."""
        inputs = iter(range(len(args) + len(kwargs)))

        def stand_in(value: Any) -> Any:
            if not isinstance(value, Tensor) and not is_constant(value):
                raise Unproven(f"takes a {type(value).__name__}")
            return Value(self, ("input", next(inputs)), self.example_of(value)) if isinstance(value, Tensor) else value

        def refuse(_: Any, name: str, *value: Any) -> None:
            raise Unproven(f"changes self.{name}")

        members = {"__getattribute__": lambda probe, name: self._read(probe, name), "__setattr__": refuse}
        probe: Any = object.__new__(type(cls.__name__, (cls,), members))
        try:
            with torch.enable_grad():
                result = probe.forward(*map(stand_in, args), **{key: stand_in(value) for key, value in kwargs.items()})
        except Unproven:
            raise
        except Exception as error:
            raise Unproven(f"raises {type(error).__name__} on a stand-in for its input") from error
        if not isinstance(result, Value) or not isinstance(result.expression, Recipe):
            raise Unproven("returns something else than a norm")
        if not self.axes_seen <= {*result.expression.axes}:
            raise Unproven("depends on the sizes of the batch")
        return result.expression, result.example

    def _read(self, probe: Any, name: str) -> Any:
        if name == "__class__":
            return type(probe)
        if isinstance(member := inspect.getattr_static(type(probe), name, None), types.FunctionType):
            if name in vars(self.module):
                raise Unproven(f"calls self.{name}, which is patched")
            for cls in type(probe).__mro__:
                self._check(vars(cls).get(name))
                if name in vars(cls) and "super" not in vars(cls)[name].__code__.co_names:
                    break
            return types.MethodType(member, probe)
        self.attributes.append(name)
        if isinstance(member, property):
            raise Unproven(f"reads the property self.{name}")
        value = getattr(self.module, name)
        if isinstance(value, Tensor):
            return Value(self, ("parameter", name, tuple(value.shape)), self.example_of(value))
        if plain_forward(value) in _PASSED_ON and not getattr(value, "inplace", False):
            return value.forward
        if not is_constant(value):
            raise Unproven(f"uses self.{name}, which is a {type(value).__name__}")
        return tuple(value) if isinstance(value, list) else value

    def _check(self, function: Any) -> None:
        """Makes sure that a function, and each one that it names, has no state but constants, which it notes."""
        if function is None or function in self._checked or function.__globals__["__name__"].startswith("torch."):
            return
        self._checked.add(function)
        if {*function.__code__.co_freevars} - {"__class__"}:
            raise Unproven("is a closure")
        codes = [function.__code__]
        for code in codes:
            codes.extend(filter(inspect.iscode, code.co_consts))
            for before, step in itertools.pairwise([None, *dis.get_instructions(code)]):
                assert step is not None
                is_of_local = before is not None and "FAST" in before.opname  # a stand-in answers for itself
                if step.opname in ("STORE_GLOBAL", "STORE_ATTR"):
                    raise Unproven(f"changes {step.argval}")
                if step.opname in ("LOAD_ATTR", "LOAD_METHOD") and not is_of_local and _STATE.fullmatch(step.argval):
                    raise Unproven(f"depends on {step.argval}")
                if step.opname == "LOAD_GLOBAL":
                    self._check_global(function.__globals__, step.argval)

    def _check_global(self, namespace: dict[str, Any], name: str) -> None:
        value = namespace.get(name, getattr(builtins, name, None))
        if isinstance(value, types.FunctionType):
            self._check(value)
        elif is_constant(value) and not isinstance(value, list):
            self.globals.append((namespace, name, namespace.get(name)))
        elif not (_is_class_or_table(value) or name in _BUILTINS or any(value is library for library in _LIBRARIES)):
            raise Unproven(f"uses the global {name}")


class _Sizes:
    """The shape of a stand-in, which notes the axes that are read."""

    def __init__(self, value: "Value") -> None:
        self._value = value

    def __len__(self) -> int:
        return int(self._value.example.dim())

    def __getitem__(self, index: Any) -> Any:
        sizes, axes = self._value.example.shape[index], range(len(self))[index]
        self._value.trace.axes_seen.update(axes if isinstance(axes, range) else [axes])
        return sizes

    def __eq__(self, other: object) -> bool:
        return bool(self[:] == other)


class Value:
    """A stand-in for a tensor. Its example gives the dtypes and the shapes."""

    def __init__(self, trace: Trace, expression: Any, example: Tensor) -> None:
        self.__dict__.update(trace=trace, expression=expression, example=example)

    def __getattr__(self, name: str) -> Any:
        is_parameter = isinstance(self.expression, tuple) and self.expression[0] == "parameter"
        if name in ("dtype", "device", "ndim", "dim", "is_cuda") or (is_parameter and name in ("shape", "size")):
            return getattr(self.example, name)
        if name in ("shape", "size"):
            return _Sizes(self) if name == "shape" else lambda dim=slice(None): _Sizes(self)[dim]
        if not inspect.isroutine(getattr(Tensor, name)):
            raise Unproven(f"reads a tensor's {name}")
        return lambda *args, **kwargs: _operation(name, getattr(Tensor, name), (self, *args), kwargs)

    def __bool__(self) -> bool:
        raise Unproven("branches on a tensor's values")

    def __eq__(self, other: object) -> bool:
        raise Unproven("compares a tensor's values")

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> "Value":
        return _operation(function.__name__, function, args, kwargs or {})


def _define_operator(name: str) -> None:
    function = getattr(operator, name)
    setattr(Value, f"__{name}__", lambda self, other: _operation(name, function, (self, other), {}))
    setattr(Value, f"__r{name}__", lambda self, other: _operation(name, function, (other, self), {}))
    # `+=` would also change the tensor for those who hold it.
    setattr(Value, f"__i{name}__", lambda self, other: _operation(f"{name}_", function, (self, other), {}))


for _name in ("add", "sub", "mul", "truediv", "pow", "getitem"):
    _define_operator(_name)


def _operation(name: str, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Value:
    values = [value for value in (*args, *kwargs.values()) if type(value) is Value]
    rule = _RULES.get(name)
    if rule is None and name not in (*_CASTS, *_VIEWS):
        raise Unproven(f"calls {name}")
    if not torch.is_grad_enabled():
        raise Unproven("has a gradient of its own")
    if any(type(value) is not Value and isinstance(value, Tensor) for value in (*args, *kwargs.values())):
        raise Unproven("makes a tensor")

    def unwrapped(field: str) -> tuple[list[Any], dict[str, Any]]:
        def unwrap(value: Any) -> Any:
            is_number = field == "expression" and type(value) is int and name in _ARITHMETIC
            return vars(value)[field] if type(value) is Value else float(value) if is_number else value

        return [*map(unwrap, args)], {key: unwrap(value) for key, value in kwargs.items()}

    (examples, example_keywords), first = unwrapped("example"), values[0]
    if name == "silu" and (any(examples[1:]) or any(example_keywords.values())):
        raise Unproven("changes a tensor in place")
    example = function(*examples, **example_keywords)
    if not example.is_floating_point() or example.device != first.example.device:
        raise Unproven("converts to integers, or to another device")
    if rule is not None:
        operands, keywords = unwrapped("expression")
        expression = rule(example.dim(), *operands, **keywords)
        if example.dim() != max(value.example.dim() for value in values):
            raise Unproven("drops an axis")
    elif name in _CASTS:
        is_exact = torch.promote_types(first.example.dtype, example.dtype) is example.dtype
        expression = first.expression if is_exact else _recipe.rounded(first.expression, example.dtype)
        if "memory_format" in kwargs:
            raise Unproven("changes a tensor's layout")
    else:
        match first.expression:
            case ("parameter", parameter, _) if (example.numel(), example.dtype) == (
                first.example.numel(),
                first.example.dtype,
            ):
                expression = ("parameter", parameter, tuple(example.shape))
            case _:
                raise Unproven(f"calls {name} on its input")
        if name == "getitem" and any(
            isinstance(i, list) for i in (args[1] if isinstance(args[1], tuple) else args[1:])
        ):
            raise Unproven("reorders a parameter")
    first.trace.operations += 1
    return Value(first.trace, expression, example)


def _axes(rank: int, dim: Any) -> tuple[int, ...]:
    return tuple(sorted(axis % rank for axis in ([dim] if isinstance(dim, int) else dim)))


def _variance(rank: int, x: Any, dim: Any, unbiased: bool = True, keepdim: bool = False, correction: int = 1) -> Any:
    if unbiased and correction != 0:
        raise Unproven("takes the unbiased variance")
    return ("mean", power(("difference", x, ("mean", x, _axes(rank, dim))), 2), _axes(rank, dim))


def _row_norm(kind: str, rank: int, x: Any, shape: Any, weight: Any, bias: Any, eps: float | None) -> Any:
    if x != _recipe.X:
        raise Unproven("normalises something else than its input")
    norm = Recipe(kind, tuple(range(rank - len(shape), rank)), eps, is_function=True)
    norm = norm if weight is None else product(norm, weight)
    return norm if bias is None else add(norm, bias)


# Each takes the result's rank, and then the function's arguments. With any others, it raises.
_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "add": lambda _, a, b: add(a, b),
    "sub": lambda _, a, b: ("difference", a, b),
    "mul": lambda _, a, b: product(a, b),
    "truediv": lambda _, a, b: power(b, -1) if a == 1.0 else product(a, power(b, -1)),
    "div": lambda _, a, b: product(a, power(b, -1)),
    "pow": lambda _, a, exponent: power(a, exponent),
}
_RULES: dict[str, Callable[..., Any]] = _ARITHMETIC | {
    "square": lambda _, a: power(a, 2),
    "sqrt": lambda _, a: power(a, 0.5),
    "rsqrt": lambda _, a: power(a, -0.5),
    "reciprocal": lambda _, a: power(a, -1),
    "silu": lambda _, a, inplace=False: ("silu", a),
    "mean": lambda rank, a, dim, keepdim=False: ("mean", a, _axes(rank, dim)),
    "sum": lambda rank, a, dim, keepdim=False: ("total", a, _axes(rank, dim)),
    "var": _variance,
    "layer_norm": lambda rank, x, normalized_shape, weight=None, bias=None, eps=1e-5: _row_norm(
        "layer_norm", rank, x, normalized_shape, weight, bias, eps
    ),
    "rms_norm": lambda rank, x, normalized_shape, weight=None, eps=None: _row_norm(
        "rms_norm", rank, x, normalized_shape, weight, None, eps
    ),
}
