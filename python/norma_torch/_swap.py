"""Replaces a model's norms. A module keeps its identity and all its state: only its class changes, to a subclass."""

import itertools
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.utils import parametrize
from torch.nn.utils.weight_norm import WeightNorm

from . import _classes, _drop_in, _fusion
from ._classes import is_swapped, reaches_new_method, subclass_of
from ._rewrite import readers_in, rewritten
from ._traced import traced


class Swapped(list[str]):
    """The names of the modules that now run on Norma's kernels. `left` has the reason for each norm that does not."""

    left: dict[str, str]


def swap(model: nn.Module) -> Swapped:
    """Makes the norms of `model` run on Norma's kernels, in place, and returns the names of the modules that changed.

    An activation is named if it can now run inside the norm before it. Parameters, buffers, hooks and state-dict keys
    stay as they are, and so do the results' dtypes and strides.
    """
    modules = _modules_of("swap", model)
    changed: set[nn.Module] = set()
    reasons: dict[nn.Module, str] = {}
    for module in reversed(modules.values()):  # a module's children come before it
        if (reason := _why_untouchable(module) or _swap_module(module, changed)) is not None:
            reasons[module] = reason
        for hook in _weight_norm_hooks(module):
            if not is_swapped(type(hook)) and (subclass := subclass_of(type(hook))) is not None:
                hook.__class__ = subclass
                changed.add(module)
    result = Swapped(name for name, module in modules.items() if module in changed)
    result.left = {name: reasons[m] for name, m in modules.items() if m in reasons and _is_named_as_norm(m)}
    return result


def unswap(model: nn.Module) -> None:
    """Undoes `swap`. Modules that the program has made from `norma_torch`'s classes stay as they are."""
    for module in _modules_of("unswap", model).values():
        for owner in (module, *_weight_norm_hooks(module)):
            _classes.restore(owner)


def _modules_of(operation: str, model: nn.Module) -> dict[str, nn.Module]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"{operation}: got {type(model).__name__}, but needs a torch.nn.Module")
    return dict(model.named_modules())


def _weight_norm_hooks(module: nn.Module) -> list[Any]:
    return [hook for hook in module._forward_pre_hooks.values() if isinstance(hook, WeightNorm)]


def _is_named_as_norm(module: nn.Module) -> bool:
    has_name = any("norm" in cls.__name__.lower() for cls in type(module).__mro__)
    return has_name and not any(True for child in module.children() for _ in child.parameters())


def _why_untouchable(module: nn.Module) -> str | None:
    if "forward" in vars(module):
        return "its forward is patched on the instance"
    if isinstance(module, LazyModuleMixin):
        return "it is lazy, and needs its first call"
    if isinstance(module, (torch.jit.ScriptModule, torch.fx.GraphModule)):
        return "its code is a graph"
    if type(module).__reduce__ is not object.__reduce__:
        return "its class pickles itself"
    return "it exchanges statistics between processes" if isinstance(module, nn.SyncBatchNorm) else None


def _swap_module(module: nn.Module, changed: set[nn.Module]) -> str | None:
    """Returns the reason if it has found no norm in the module's own code."""
    cls: Any = parametrize.type_before_parametrizations(module)
    if is_swapped(cls) or cls.forward.__module__.startswith("norma_torch"):
        return None
    reason = traced(cls).why_not(module) if _may_spell_out_a_norm(module, cls) else "calls layers of its own"
    subclass = subclass_of(cls, is_traced=reason is None)
    has_norm = reaches_new_method(subclass)
    norms, fused = _deferred_children(module, cls) if reason is not None else (frozenset[str](), set[nn.Module]())
    if norms:
        subclass = subclass_of(cls, norms)
    if reaches_new_method(subclass):
        is_parametrized = parametrize.is_parametrized(module)
        # A parametrization's class gives way to its first base when the parametrization is removed.
        module.__class__ = _classes.with_bases(type(module), (subclass,)) if is_parametrized else subclass
        changed.update(fused, [module] if has_norm else [])
    return None if has_norm else f"its forward {reason}"


def _may_spell_out_a_norm(module: nn.Module, cls: Any) -> bool:
    is_own_code = not cls.forward.__module__.startswith("torch.")
    return is_own_code and all(type(child) in (nn.Identity, nn.SiLU) for child in module.children())


def _deferred_children(module: nn.Module, cls: Any) -> tuple[frozenset[str], set[nn.Module]]:
    """The norms that may gain from knowing the next layers, and the activations that they can apply."""
    children = {name: child for name, child in module._modules.items() if child is not None}
    norms = frozenset(name for name, child in children.items() if type(child).forward in _fusion.STARTS)
    if not norms:
        return norms, set()
    links: set[tuple[str, Any]] = {*itertools.pairwise(children)} if isinstance(module, nn.Sequential) else set()
    for base in cls.__mro__:
        for method in _classes.methods_of(base).values():
            links.update(found.links if (found := rewritten(method, norms)) else ())
    gaining, fused = set(), set()
    for name, after in links:
        layer = children.get(after) if isinstance(after, str) else after
        if name not in norms or layer is None:
            continue
        forward = type(layer).forward if isinstance(layer, nn.Module) else layer
        is_activation = forward in _fusion.ACTIVATIONS
        if is_activation and isinstance(layer, nn.Module) and isinstance(children[name], (nn.GroupNorm, _BatchNorm)):
            fused.add(layer)
        if is_activation or layer is _drop_in.modulated or _fusion.passes_on(layer, forward) or _note_readers(layer):
            gaining.add(name)
    return frozenset(gaining), fused


def _note_readers(layer: nn.Module) -> bool:
    """Returns whether one product is the only reader of the layer's input."""
    if isinstance(layer, nn.Sequential):
        inner = [*layer][:1]
    else:
        names = _fusion.READERS[type(layer).forward] = readers_in(_classes.original_of(type(layer)).forward)
        inner = [child for name in names if isinstance(child := layer._modules.get(name), nn.Module)]
    for child in inner:
        _note_readers(child)
    return _fusion.only_product(layer) is not None


def _new_swapped(cls: Any, norms: tuple[str, ...] = (), is_traced: bool = False) -> Any:
    """Pickles name this function."""
    return object.__new__(subclass_of(cls, frozenset(norms), is_traced) or cls)
