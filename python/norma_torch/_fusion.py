"""Puts off a norm until the layers after it are known. It can then apply their activation, and write what they read.

The caller sees to it that a `Deferred` goes nowhere but to the next `apply` or to `force`.
"""

from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.nn.modules import module as hooks

from ._formulas import Activation, activated

# For the `forward` of a norm, a function with the same arguments that may return a Deferred.
STARTS: dict[Any, Callable[..., Any]] = {}
# For the `forward` of any module, the children to which it gives its input, if it does nothing else with it.
READERS: dict[Any, tuple[str, ...]] = {}
ACTIVATIONS: dict[Any, Activation] = {nn.SiLU.forward: "silu", F.silu: "silu", nn.ReLU.forward: "relu", F.relu: "relu"}
_DROPOUTS = (nn.Dropout.forward, nn.Dropout1d.forward, nn.Dropout2d.forward, nn.Dropout3d.forward)
_PRODUCTS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)
_CALL = nn.Module.__call__


class Use:
    """What becomes of a norm's result: it goes through the activation, and then to this layer alone."""

    activation: Activation = None
    inplace = False
    layer: Any = None

    def activated(self, y: Tensor) -> Tensor:
        return y if self.activation is None else activated(y, self.activation, self.inplace)

    def product(self) -> Any:
        """The Linear or convolution that is the only reader of the result, or None."""
        return only_product(self.layer)


class Deferred(Use):
    """A call of a function that takes the keyword `use`."""

    def __init__(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
        self.call: Any = function, args, kwargs


def force(x: Any, layer: Any = None) -> Any:
    if type(x) is not Deferred:
        return x
    (function, args, kwargs), x.call, x.layer = x.call, None, layer  # the input need not outlive the norm
    return function(*args, **kwargs, use=x)


def apply(layer: Any, x: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`layer(x, ...)`, where both x and the result may be deferred."""
    # Inductor gets the other norms anyway, and each look at a layer would be a guard that every step has to check.
    if is_dynamo_compiling() and type(x) is not Deferred and not isinstance(layer, nn.GroupNorm):
        return layer(x, *args, **kwargs)
    forward = plain_forward(layer)
    if type(x) is Deferred:
        if passes_on(layer, forward) and not args and not kwargs:
            return x
        if x.activation is None and forward in ACTIVATIONS and not args and kwargs.keys() <= {"inplace"}:
            x.activation, x.inplace = ACTIVATIONS[forward], kwargs.get("inplace", getattr(layer, "inplace", False))
            return x
        x = force(x, layer)
    if forward in STARTS and type(x) is Tensor:
        return STARTS[forward](layer, x, *args, **kwargs)
    return layer(x, *args, **kwargs)


def sequential(self: nn.Sequential, input: Any) -> Any:
    for layer in self:
        input = apply(layer, input)
    return force(input)


sequential.__annotations__ = {}  # which torch.fx would copy into its graph


def plain_forward(layer: Any) -> Any:
    """The function that is all that a call of the layer runs, or None if a hook or a patch may see the call."""
    if not isinstance(layer, nn.Module):
        return layer if layer is F.silu or layer is F.relu else None
    is_watched = (
        layer._forward_hooks
        or layer._forward_pre_hooks
        or layer._backward_hooks
        or layer._backward_pre_hooks
        or hooks._global_forward_hooks
        or hooks._global_forward_pre_hooks
        or hooks._global_backward_hooks
        or hooks._global_backward_pre_hooks
        or layer._compiled_call_impl is not None
        or "forward" in layer.__dict__
        or type(layer).__call__ is not _CALL
    )
    return None if is_watched else type(layer).forward


def passes_on(layer: Any, forward: Any) -> bool:
    """Whether the layer now returns its input."""
    return forward is nn.Identity.forward or (forward in _DROPOUTS and (layer.p == 0 or not layer.training))


def only_product(layer: Any) -> Any:
    forward = plain_forward(layer)
    if forward is not None and type(layer) in _PRODUCTS:
        is_plain = type(layer.weight) is nn.Parameter and getattr(layer, "padding_mode", "zeros") == "zeros"
        return layer if is_plain else None
    if forward is nn.Sequential.forward or forward is sequential:
        return only_product(layer[0]) if len(layer) > 0 else None
    readers = [child for name in READERS.get(forward, ()) if (child := getattr(layer, name, None)) is not None]
    return only_product(readers[0]) if len(readers) == 1 else None
