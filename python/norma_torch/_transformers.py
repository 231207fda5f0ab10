"""The RMSNorm classes of Transformers, each with its own order of rounding.

They are listed by name, because similar ones differ: most of Qwen's multiply by the weight, and some by 1 + weight.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .functional import rms_norm


def _rounded_then_weighted(x: Tensor, weight: Tensor, eps: float, rounded: torch.dtype) -> Tensor:
    if rounded is torch.float32 and weight.dtype is rounded:
        return rms_norm(x, weight.shape, weight, eps, out_dtype=rounded)
    return weight * rms_norm(x, weight.shape, None, eps, out_dtype=rounded)


def _llama(self: Any, hidden_states: Tensor) -> Tensor:
    return _rounded_then_weighted(hidden_states, self.weight, self.variance_epsilon, hidden_states.dtype)


def _llama4(self: Any, x: Tensor) -> Tensor:
    return _rounded_then_weighted(x, self.weight, self.eps, x.dtype)


def _t5(self: Any, hidden_states: Tensor) -> Tensor:
    is_narrow = self.weight.dtype in (torch.float16, torch.bfloat16)
    rounded = self.weight.dtype if is_narrow else torch.promote_types(hidden_states.dtype, torch.float32)
    return _rounded_then_weighted(hidden_states, self.weight, self.variance_epsilon, rounded)


def _gemma(self: Any, x: Tensor) -> Tensor:
    return rms_norm(x, self.weight.shape, self.weight, self.eps, weight_offset=1.0)


def _gemma4(self: Any, hidden_states: Tensor) -> Tensor:
    return rms_norm(hidden_states, hidden_states.shape[-1:], self.weight if self.with_scale else None, self.eps)


_MODELS: dict[Callable[..., Tensor], str] = {
    _llama: """Llama MllamaText Mistral Mistral3 Mistral4 Ministral Ministral3 Mixtral Qwen2 Qwen2Moe Qwen2VL Qwen2_5_VL
        Qwen2_5Omni Qwen3 Qwen3Moe Qwen3VLText Qwen3VLMoeText Qwen3OmniMoe Qwen3OmniMoeText Qwen3OmniMoeThinkerText
        Qwen3OmniMoeCode2Wav""",
    _llama4: "Llama4Text",
    _gemma: "Gemma Gemma2 Gemma3 RecurrentGemma VaultGemma T5Gemma T5Gemma2 Qwen3Next Qwen3_5 Qwen3_5Moe",
    _gemma4: "Gemma3n Gemma4 Gemma4Unified",
}

FORWARDS = {f"{model}RMSNorm": forward for forward, models in _MODELS.items() for model in models.split()}
FORWARDS |= {f"{model}LayerNorm": _t5 for model in ("T5", "MT5", "UMT5", "LongT5")}


def forward_for(cls: type) -> Callable[..., Tensor] | None:
    """The `forward` that takes the place of this class's, if it is one of those above."""
    return FORWARDS.get(cls.__name__) if cls.__module__.startswith("transformers.models.") else None
