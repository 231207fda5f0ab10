"""Drop-ins, with the names, arguments and defaults that Apex and other libraries of norm kernels have."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from . import functional
from .functional import weight_norm

__all__ = [
    "FusedLayerNorm",
    "FusedLayerNormAffineFunction",
    "FusedRMSNorm",
    "GroupNorm",
    "MixedFusedLayerNorm",
    "MixedFusedRMSNorm",
    "fast_layernorm",
    "fused_layer_norm",
    "fused_layer_norm_affine",
    "fused_rms_norm",
    "fused_rms_norm_affine",
    "l2_norm_fn",
    "masked_group_norm",
    "mixed_dtype_fused_layer_norm_affine",
    "mixed_dtype_fused_rms_norm_affine",
    "weight_norm",
]

_Shape = int | Sequence[int]


def _result_dtype(input: Tensor, usual: torch.dtype) -> torch.dtype:
    """Under autocast, Apex returns autocast's dtype."""
    is_cast = input.is_cuda and torch.is_autocast_enabled("cuda")
    return torch.get_autocast_dtype("cuda") if is_cast else usual


def fused_layer_norm_affine(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    normalized_shape: _Shape,
    eps: float = 1e-6,
    memory_efficient: bool = False,
) -> Tensor:
    """Apex's LayerNorm."""
    dtype = _result_dtype(input, input.dtype)
    return functional.layer_norm(
        input, normalized_shape, weight, bias, eps, out_dtype=dtype, memory_efficient=memory_efficient
    )


def fused_layer_norm(
    input: Tensor, normalized_shape: _Shape, eps: float = 1e-6, memory_efficient: bool = False
) -> Tensor:
    """Apex's LayerNorm without parameters."""
    return fused_layer_norm_affine(input, None, None, normalized_shape, eps, memory_efficient)


def mixed_dtype_fused_layer_norm_affine(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    normalized_shape: _Shape,
    eps: float = 1e-6,
    memory_efficient: bool = False,
) -> Tensor:
    """Apex's LayerNorm with a result of the weight's dtype."""
    dtype = _result_dtype(input, weight.dtype)
    return functional.layer_norm(
        input, normalized_shape, weight, bias, eps, out_dtype=dtype, memory_efficient=memory_efficient
    )


def fused_rms_norm_affine(
    input: Tensor, weight: Tensor | None, normalized_shape: _Shape, eps: float = 1e-6, memory_efficient: bool = False
) -> Tensor:
    """Apex's RMSNorm."""
    dtype = _result_dtype(input, input.dtype)
    return functional.rms_norm(input, normalized_shape, weight, eps, out_dtype=dtype, memory_efficient=memory_efficient)


def fused_rms_norm(
    input: Tensor, normalized_shape: _Shape, eps: float = 1e-6, memory_efficient: bool = False
) -> Tensor:
    """Apex's RMSNorm without a weight."""
    return fused_rms_norm_affine(input, None, normalized_shape, eps, memory_efficient)


def mixed_dtype_fused_rms_norm_affine(
    input: Tensor, weight: Tensor, normalized_shape: _Shape, eps: float = 1e-6, memory_efficient: bool = False
) -> Tensor:
    """Apex's RMSNorm with a result of the weight's dtype."""
    dtype = _result_dtype(input, weight.dtype)
    return functional.rms_norm(input, normalized_shape, weight, eps, out_dtype=dtype, memory_efficient=memory_efficient)


class FusedLayerNormAffineFunction:
    """Apex's autograd function of that name, of which programs call only `apply`. It takes no notice of autocast."""

    @staticmethod
    def apply(
        input: Tensor,
        weight: Tensor,
        bias: Tensor,
        normalized_shape: _Shape,
        eps: float,
        memory_efficient: bool = False,
    ) -> Tensor:
        return functional.layer_norm(input, normalized_shape, weight, bias, eps, memory_efficient=memory_efficient)


class FusedLayerNorm(nn.LayerNorm):
    """Apex's module of that name."""

    def __init__(
        self, normalized_shape: Any, eps: float = 1e-5, elementwise_affine: bool = True, memory_efficient: bool = False
    ) -> None:
        super().__init__(normalized_shape, eps, elementwise_affine)
        self.memory_efficient = memory_efficient

    def forward(self, input: Tensor) -> Tensor:
        shape, saves_output = self.normalized_shape, self.memory_efficient
        return fused_layer_norm_affine(input, self.weight, self.bias, shape, self.eps, saves_output)


class FusedRMSNorm(nn.RMSNorm):
    """Apex's module of that name."""

    eps: float

    def __init__(
        self, normalized_shape: Any, eps: float = 1e-5, elementwise_affine: bool = True, memory_efficient: bool = False
    ) -> None:
        super().__init__(normalized_shape, eps, elementwise_affine)
        self.memory_efficient = memory_efficient

    def forward(self, input: Tensor) -> Tensor:
        return fused_rms_norm_affine(input, self.weight, self.normalized_shape, self.eps, self.memory_efficient)


class _Mixed:
    def __init__(
        self,
        normalized_shape: _Shape,
        eps: float = 1e-5,
        *,
        memory_efficient: bool = False,
        elementwise_affine: bool = True,
    ) -> None:
        if not elementwise_affine:
            raise RuntimeError(
                f"{type(self).__name__}: elementwise_affine is false, but the result needs a weight's dtype"
            )
        super().__init__(normalized_shape, eps, True, memory_efficient)  # type: ignore[call-arg]


class MixedFusedLayerNorm(_Mixed, FusedLayerNorm):
    """Apex's module of that name, whose result has the weight's dtype."""

    def forward(self, input: Tensor) -> Tensor:
        shape, saves_output = self.normalized_shape, self.memory_efficient
        return mixed_dtype_fused_layer_norm_affine(input, self.weight, self.bias, shape, self.eps, saves_output)


class MixedFusedRMSNorm(_Mixed, FusedRMSNorm):
    """Apex's module of that name, whose result has the weight's dtype."""

    def forward(self, input: Tensor) -> Tensor:
        shape, saves_output = self.normalized_shape, self.memory_efficient
        return mixed_dtype_fused_rms_norm_affine(input, self.weight, shape, self.eps, saves_output)


class GroupNorm(nn.GroupNorm):
    """The module of `apex.contrib.group_norm`. `act` is "", "silu" or "swish", in any letter case."""

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        act: str = "",
    ) -> None:
        if act.lower() not in ("", "silu", "swish"):
            raise ValueError(f"GroupNorm: act is {act!r}, but needs to be '', 'silu' or 'swish'")
        super().__init__(num_groups, num_channels, eps, affine, device, dtype)
        self.act = act.lower()

    def forward(self, input: Tensor) -> Tensor:
        weight, bias = self.weight, self.bias
        return functional.group_norm(
            input, self.num_groups, weight, bias, self.eps, activation="silu" if self.act else None
        )


def fast_layernorm(layernorm: Any, x: Tensor) -> Tensor:
    """Applies a module that has a `weight`, a `bias`, and an `eps` or a `variance_epsilon`, as a LayerNorm."""
    eps = layernorm.variance_epsilon if hasattr(layernorm, "variance_epsilon") else layernorm.eps
    shape = layernorm.normalized_shape if hasattr(layernorm, "normalized_shape") else x.shape[-1:]
    return functional.layer_norm(x, shape, layernorm.weight, layernorm.bias, eps)


def l2_norm_fn(x: Tensor, eps: float = 1e-6, output_dtype: torch.dtype | None = None) -> Tensor:
    """x / sqrt(Σx² + eps), over the last axis."""
    return functional.l2_norm(x, -1, eps, out_dtype=output_dtype)


def masked_group_norm(
    x: Tensor, mask: Tensor | None, weight: Tensor | None, bias: Tensor | None, groups: int, eps: float
) -> Tensor:
    """The GroupNorm of [batch, channels, time]. `mask` is [batch, time], and true marks padding."""
    return functional.group_norm(x, groups, weight, bias, eps, padding_mask=mask)
