"""Makes the subclasses that `swap` gives to modules. Each passes for its original as far as Python lets it."""

import functools
import sys
import types
from typing import Any

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from . import _drop_in, _fusion
from ._rewrite import rewritten
from ._traced import traced


def original_of(cls: Any) -> Any:
    return vars(cls).get("_norma_original", cls)


def _equals(cls: Any, other: Any) -> bool:
    # FSDP caches a subclass for each class, and would give a swapped one to a model that is not, or the reverse.
    if sys._getframe(1).f_globals.get("__name__", "").startswith("torch.distributed.fsdp._fully_shard"):
        return cls is other
    return isinstance(other, type) and original_of(cls) is original_of(other)


@functools.cache
def _metaclass(base: Any) -> Any:
    """Its classes equal their originals, since tools such as `fuse_modules` look a module's type up in tables."""
    members = {"__eq__": _equals, "__hash__": lambda cls: type.__hash__(original_of(cls))}
    return base if vars(base).get("_is_normas") else type(base.__name__, (base,), members | {"_is_normas": True})


def _forward_from(start: Any, original: Any) -> Any:
    @functools.wraps(original)
    def forward(*args: Any, **kwargs: Any) -> Any:
        return _fusion.force(start(*args, **kwargs))

    _fusion.STARTS[forward] = start
    return forward


def methods_of(cls: Any) -> dict[str, Any]:
    """Those of its own that may be rewritten."""
    if cls in (nn.Module, nn.SyncBatchNorm) or cls.__module__.startswith("norma_torch"):
        return {}
    return {name: f for name, f in vars(cls).items() if isinstance(f, types.FunctionType) and not name.startswith("__")}


def _new_methods(cls: Any, norms: frozenset[str]) -> dict[str, Any]:
    if cls is nn.Sequential:
        return {"forward": _fusion.sequential} if norms else {}
    found = {name: new for name, method in methods_of(cls).items() if (new := rewritten(method, norms)) is not None}
    if cls is _BatchNorm and "forward" in found:
        return {
            "forward": _forward_from(functools.partial(_drop_in.start_batch_norm, found["forward"].start), cls.forward)
        }
    if "forward" in found and found["forward"].has_norm:
        _fusion.STARTS[found["forward"].function] = found["forward"].start
    return {name: new.function for name, new in found.items()}


def subclass_of(cls: Any, norms: frozenset[str] = frozenset(), is_traced: bool = False) -> Any:
    """None if no method would change. `norms` names the children whose calls are deferred."""
    return _subclass_of(id(cls), cls, norms, is_traced)  # classes that are equal may still differ


@functools.cache
def _subclass_of(_: int, cls: Any, norms: frozenset[str], is_traced: bool) -> Any:
    methods = {"forward": _forward_from(traced(cls).start, cls.forward)} if is_traced else _new_methods(cls, norms)
    # With these, a call of `super()` reaches the new methods too.
    bases = [new for base in cls.__bases__ if not is_traced and (new := subclass_of(base, norms)) is not None]
    if not methods and not bases:
        return None

    def reduce(self: Any, protocol: int) -> tuple[Any, ...]:
        """The class cannot be imported, so a pickle names what it was made from."""
        from ._swap import _new_swapped

        state = self.__getstate__() if hasattr(self, "__getstate__") else vars(self)
        return _new_swapped, (cls, tuple(sorted(norms)), is_traced), state

    members = {
        **methods,
        "__module__": cls.__module__,
        "__qualname__": cls.__qualname__,
        "__doc__": cls.__doc__,
        "__reduce_ex__": reduce,
        "__prepare_scriptable__": _prepare_scriptable,
        "_norma_original": cls,
        "_norma_methods": {*methods}.union(*(base._norma_methods for base in bases)),
    }
    metaclass: Any = type(cls)
    return _metaclass(metaclass)(cls.__name__, (cls, *bases), members)


def _prepare_scriptable(module: nn.Module) -> Any:
    """torch.jit.script compiles the source, and so needs the original."""
    restore(module)
    return module.__prepare_scriptable__() if hasattr(module, "__prepare_scriptable__") else module  # type: ignore[operator]


def reaches_new_method(subclass: Any) -> bool:
    """Whether one of its new methods is not hidden by a class that never calls `super()`."""
    for name in () if subclass is None else subclass._norma_methods:
        for cls in subclass.__mro__:
            if name in vars(cls) and original_of(cls) is not cls:
                return True
            if name in vars(cls) and "super" not in getattr(getattr(vars(cls)[name], "__code__", None), "co_names", ()):
                break
    return False


def is_swapped(cls: Any) -> bool:
    return hasattr(cls, "_norma_original")


def with_bases(cls: Any, bases: tuple[Any, ...]) -> Any:
    """A copy of a class that was made for one module, as by a parametrization or FSDP. Its deep copies share it."""
    return type(cls.__name__, bases, {k: v for k, v in vars(cls).items() if k not in ("__dict__", "__weakref__")})


def _restored(cls: Any) -> Any:
    if original_of(cls) is not cls or not is_swapped(cls):
        return original_of(cls)
    return with_bases(cls, tuple(map(_restored, cls.__bases__)))


def restore(owner: Any) -> None:
    """Gives an object its original class again."""
    owner.__class__ = _restored(type(owner))
