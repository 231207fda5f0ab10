"""The algebra by which a chain of element-wise operations and means is recognised as a norm.

An expression is a number, a `Recipe`, or a tuple of an operation's name and its operands. Those that are equal but for
rounding and the order of their factors compare equal.
"""

import dataclasses
from typing import Any

import torch

X, GATE = ("input", 0), ("input", 1)


class Unproven(Exception):
    """Its message ends the sentence "The module was left, because its forward"."""


@dataclasses.dataclass(frozen=True)
class Recipe:
    """A call of a norm. A parameter is ("parameter", its name, its shape beside x)."""

    kind: str
    axes: tuple[int, ...]
    eps: float | None
    gate: str | None = None  # "first" or "last"
    rounded: torch.dtype | None = None  # before the weight
    weight: Any = None
    weight_offset: float = 0.0
    bias: Any = None
    is_function: bool = False  # one of PyTorch's, whose result does not follow its input's strides


def _is(name: str, expression: Any) -> bool:
    return isinstance(expression, tuple) and expression[0] == name


def _factors(expression: Any) -> list[Any]:
    return list(expression[1:]) if _is("product", expression) else [expression]


def _normalised_by(factor: Any) -> tuple[Any, Recipe] | None:
    """If the factor is the reciprocal of a norm's divisor: what it divides, and the norm."""
    match factor:
        case ("power", ("sum", (("mean" | "total") as how, ("power", d, 2), axes), float(eps)), -0.5):
            pass
        case _:
            return None
    kind, source = "rms_norm" if how == "mean" else "l2_norm", d
    match d:
        case ("difference", values, ("mean", averaged, over)) if (averaged, over, how) == (values, axes, "mean"):
            kind, source = "layer_norm", values
    if source != X and (source != product(X, ("silu", GATE)) or kind == "l2_norm"):
        return None
    return d, Recipe(kind, axes, eps, None if source == X else "first")


def product(a: Any, b: Any) -> Any:
    if a == b and not isinstance(a, float):
        return power(a, 2)
    factors = _factors(a) + _factors(b)
    for factor in factors:
        if (found := _normalised_by(factor)) and all(each in factors for each in _factors(found[0])):
            for each in (factor, *_factors(found[0])):
                factors.remove(each)
            factors.append(found[1])
            break
    recipe = next((factor for factor in factors if isinstance(factor, Recipe)), None)
    if recipe is None:
        return ("product", *sorted(factors, key=repr))
    factors.remove(recipe)
    for factor in factors:
        recipe = _times(recipe, factor)
    return recipe


def _times(recipe: Recipe, factor: Any) -> Recipe:
    if factor == 1.0:
        return recipe
    if factor == ("silu", GATE) and recipe.gate is None and recipe.kind != "l2_norm":
        return dataclasses.replace(recipe, gate="last")
    weight, offset = factor[1:] if _is("sum", factor) else (factor, 0.0)
    is_free = recipe.weight is None and recipe.bias is None and recipe.kind != "l2_norm"
    if not (is_free and _is("parameter", weight) and isinstance(offset, float)):
        raise Unproven("multiplies a norm by something else than one weight or a gate")
    return dataclasses.replace(recipe, weight=weight, weight_offset=offset)


def add(a: Any, b: Any) -> Any:
    if isinstance(a, float) or isinstance(b, Recipe):
        a, b = b, a
    if not isinstance(a, Recipe):
        return ("sum", a, b)
    if a.kind != "layer_norm" or a.bias is not None or a.gate == "last" or not _is("parameter", b):
        raise Unproven("adds to a norm something else than a LayerNorm's bias")
    return dataclasses.replace(a, bias=b)


def power(base: Any, exponent: Any) -> Any:
    match base:
        case ("power", inner, 0.5) if exponent == -1:
            return ("power", inner, -0.5)
    return ("power", base, exponent)


def rounded(expression: Any, dtype: torch.dtype) -> Any:
    """Only the rounding before the weight is kept. To leave out a later one, or a statistic's, loses nothing."""
    if expression in (X, GATE):
        raise Unproven("rounds its input")
    is_bare = isinstance(expression, Recipe) and expression.weight is None and expression.bias is None
    return dataclasses.replace(expression, rounded=dtype) if is_bare else expression
