"""A BatchNorm with an activation."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from . import _fusion
from ._formulas import Activation


class Activated(nn.Module):
    """It holds the BatchNorm as a child, since tools such as `convert_sync_batchnorm` replace each BatchNorm by one of
    their own, and would drop its activation. The child's attributes, parameters and keys pass for its own.
    """

    norm: nn.Module

    def __init__(self, norm: nn.Module, activation: Activation) -> None:
        if activation not in ("silu", "relu"):
            raise ValueError(f"BatchNorm: activation is {activation!r}, but needs to be None, 'silu' or 'relu'")
        super().__init__()
        self.activation = activation
        self.norm = norm

    def forward(self, input: Tensor) -> Any:
        activation = F.silu if self.activation == "silu" else F.relu
        return _fusion.force(_fusion.apply(activation, _fusion.apply(self.norm, input)))

    def extra_repr(self) -> str:
        return f"activation={self.activation!r}"

    def add_module(self, name: str, module: nn.Module | None) -> None:
        super().add_module(name, module)
        if name == "norm" and module is not None:
            vars(self).update(_parameters=module._parameters, _buffers=module._buffers)

    def __getattr__(self, name: str) -> Any:
        modules = vars(self).get("_modules", {})
        is_own = name in modules or "norm" not in modules or name.startswith("__")
        return super().__getattr__(name) if is_own else getattr(modules["norm"], name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "norm":
            self.add_module(name, value)
        elif name in ("eps", "momentum", "track_running_stats"):
            setattr(self.norm, name, value)
        else:
            super().__setattr__(name, value)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.norm.state_dict(*args, **kwargs)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *others: Any) -> None:
        self.norm._load_from_state_dict(state_dict, prefix, *others)
        # The child's own turn comes next, and must find its keys.
        state_dict.update(self.norm.state_dict(prefix=f"{prefix}norm.", keep_vars=True))
