import types

import pytest
import torch
import torch.nn.functional as F
from norma_torch import compat
from support import assert_near, masked, padding, with_gradients


@pytest.mark.parametrize("memory_efficient", [False, True])
def test_apex_modules(memory_efficient, device):
    x = torch.randn(3, 8, device=device) / 100  # so that eps matters
    for ours, theirs in (
        (compat.FusedLayerNorm(8, memory_efficient=memory_efficient), torch.nn.LayerNorm(8)),
        (compat.FusedLayerNorm([8], 1e-4, False, memory_efficient), torch.nn.LayerNorm(8, 1e-4, False)),
        (compat.FusedRMSNorm(8, memory_efficient=memory_efficient), torch.nn.RMSNorm(8, 1e-5)),
        (compat.MixedFusedLayerNorm(8, memory_efficient=memory_efficient), torch.nn.LayerNorm(8)),
        (compat.MixedFusedRMSNorm(8, memory_efficient=memory_efficient), torch.nn.RMSNorm(8, 1e-5)),
    ):
        ours.load_state_dict({key: torch.rand(8) + 1 for key in theirs.state_dict()})
        theirs.load_state_dict(ours.state_dict())
        assert_near(*(with_gradients(m.to(device), [x], m.parameters()) for m in (ours, theirs)), 1e-5)
        is_mixed = type(ours).__name__.startswith("Mixed")
        assert ours.half()(x).dtype is (torch.float16 if is_mixed else torch.float32)
    with pytest.raises(RuntimeError, match="MixedFusedRMSNorm: elementwise_affine is false"):
        compat.MixedFusedRMSNorm(8, elementwise_affine=False)


@pytest.mark.parametrize("act", ["", "silu", "Swish"])
def test_apex_group_norm(act, device):
    x, norm = torch.randn(3, 4, 2, 5, device=device), compat.GroupNorm(2, 4, device=device, act=act)
    assert_near([norm(x)], [F.silu(F.group_norm(x, 2)) if act else F.group_norm(x, 2)], 1e-5)
    with pytest.raises(ValueError, match="act is 'gelu'"):
        compat.GroupNorm(2, 4, act="gelu")


def test_functions(device):
    x, w, b = torch.randn(3, 4, 5, device=device) / 300, torch.randn(5, device=device), torch.randn(5, device=device)
    layer, rms = F.layer_norm(x, [5], eps=1e-6), F.rms_norm(x, [5], eps=1e-6)
    for got, expected in (
        (compat.fused_layer_norm(x, [5]), layer),
        (compat.fused_layer_norm_affine(x, w, b, [5]), layer * w + b),
        (compat.mixed_dtype_fused_layer_norm_affine(x, w.double(), b.double(), [5]), (layer * w + b).double()),
        (compat.FusedLayerNormAffineFunction.apply(x, w, b, torch.Size([5]), 1e-6, False), layer * w + b),
        (compat.fused_rms_norm(x, [5]), rms),
        (compat.fused_rms_norm_affine(x, w, [5]), rms * w),
        (compat.mixed_dtype_fused_rms_norm_affine(x, w.double(), [5]), (rms * w).double()),
        (compat.fast_layernorm(torch.nn.LayerNorm(5, 1e-6, device=device), x), layer),
        (compat.fast_layernorm(types.SimpleNamespace(weight=w, bias=b, variance_epsilon=1e-6), x), layer * w + b),
        (compat.l2_norm_fn(x), x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt()),
        (compat.weight_norm(x, w[:3].view(3, 1, 1)), torch._weight_norm(x, w[:3].view(3, 1, 1))),
        (compat.masked_group_norm(x, None, w[:4], b[:4], 2, 1e-5), F.group_norm(x, 2, w[:4], b[:4])),
        (compat.masked_group_norm(x, padding(x), w[:4], b[:4], 2, 1e-5), masked(x, w[:4], b[:4], False)),
    ):
        assert got.dtype is expected.dtype
        assert_near([got], [expected], 1e-5)


def test_apex_returns_autocasts_dtype(gpu):
    with torch.autocast(gpu, torch.bfloat16):
        assert compat.FusedLayerNorm(8).to(gpu)(torch.randn(3, 8, device=gpu)).dtype is torch.bfloat16
