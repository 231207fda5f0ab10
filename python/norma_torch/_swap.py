"""Replaces a model's norms. A module keeps its identity and all its state: only its class changes, to a subclass."""

import functools
import itertools
from typing import Any

from torch import nn
from torch.nn.utils import parametrize

from . import _modules
from ._transformers import forward_for

_SUBCLASSES: dict[type, type] = {
    ours.__bases__[-1]: ours
    for ours in (
        _modules.LayerNorm,
        _modules.RMSNorm,
        _modules.GroupNorm,
        _modules.BatchNorm1d,
        _modules.BatchNorm2d,
        _modules.BatchNorm3d,
        _modules.InstanceNorm1d,
        _modules.InstanceNorm2d,
        _modules.InstanceNorm3d,
        _modules._WeightNorm,
        _modules.Sequential,
    )
}


def swap(model: nn.Module) -> list[str]:
    """Makes the norms of `model` run on Norma's kernels, in place, and returns the names of the modules that changed.

    A SiLU is named if it can now run inside the GroupNorm before it. Parameters, buffers, hooks and state-dict keys
    stay as they are. A norm whose class or instance has a `forward` of its own is left alone.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"swap: got {type(model).__name__}, but needs a torch.nn.Module")
    changed = {module for module in model.modules() if not isinstance(module, nn.Sequential) and _change_class(module)}
    for module in model.modules():
        if isinstance(module, nn.Sequential):
            fused = [second for first, second in itertools.pairwise(module) if _modules.can_fuse(first, second)]
            if fused and _change_class(module):
                changed.update(fused)
    return [name for name, module in model.named_modules() if module in changed]


def _change_class(module: nn.Module) -> bool:
    subclass = _subclass_of(parametrize.type_before_parametrizations(module))
    if subclass is None or "forward" in module.__dict__:
        return False
    if parametrize.is_parametrized(module):
        # Its class was made for it alone, and gives way to the first base when the parametrization is removed.
        type(module).__bases__ = (subclass,)
    else:
        module.__class__ = subclass
    return True


@functools.cache
def _subclass_of(cls: Any) -> Any:
    if cls in _SUBCLASSES:
        return _SUBCLASSES[cls]
    members = {"__module__": cls.__module__, "__reduce_ex__": _reduce}
    for base in cls.__mro__:
        if base in _SUBCLASSES.values() or vars(base).get("__reduce_ex__") is _reduce:
            return None
        # A subclass of Sequential keeps its own forward, and gets the fusion where that calls super().
        if base in _SUBCLASSES and (base is nn.Sequential or cls.forward is base.forward):
            return type(cls.__name__, (cls, _SUBCLASSES[base]), members)
        if (forward := forward_for(base)) is not None and cls.forward is vars(base).get("forward"):
            return type(cls.__name__, (cls,), {**members, "forward": forward})
    return None


def _reduce(module: nn.Module, protocol: int) -> tuple[Any, ...]:
    """A class that `_subclass_of` has made cannot be imported, so a pickle names the one that it was made from."""
    return _new_swapped, (type(module).__bases__[0],), module.__getstate__()


def _new_swapped(cls: Any) -> Any:
    return object.__new__(_subclass_of(cls))
