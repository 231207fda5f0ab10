"""Which norms `swap` takes, by what their `forward` computes."""

import copy
import importlib

import diffusers.models.normalization
import norma_torch
import pytest
import timm.layers
import torch
import torch.nn.functional as F
from support import FLOATS, TOLERANCE, assert_near, last, operations, randomised, swapped_copy, trained
from torch import nn

EPS, calls = 1e-6, []


def of_transformers(model, name):
    return getattr(importlib.import_module(f"transformers.models.{model}.modeling_{model}"), name)


@pytest.mark.parametrize(
    ("model", "name"),
    [
        ("llama", "LlamaRMSNorm"),
        ("llama4", "Llama4TextRMSNorm"),
        ("t5", "T5LayerNorm"),
        ("gemma", "GemmaRMSNorm"),
        ("gemma3n", "Gemma3nRMSNorm"),
        ("olmo2", "Olmo2RMSNorm"),
        ("cohere", "CohereLayerNorm"),
    ],
)
def test_each_order_of_rounding_is_kept(model, name, device):
    for dtype in FLOATS[1:]:
        for weight_dtype in (dtype, torch.float32, torch.bfloat16):
            theirs = randomised(of_transformers(model, name)(64), device, weight_dtype)
            ours, x = swapped_copy(theirs), torch.randn(32, 64).to(device, dtype)
            got, expected = trained(ours, x), trained(theirs, x)
            assert [t.dtype for t in got] == [t.dtype for t in expected]
            assert operations(lambda ours=ours, x=x: ours(x)) == ["norma::norm_forward"] or weight_dtype is not dtype
            # Both sides round, and Transformers rounds each step of its backward pass.
            assert_near(got, expected, 4 * max(TOLERANCE[dtype], TOLERANCE[weight_dtype]))
            if got[0].element_size() == 2:
                # The other order of rounding changes about a quarter of the elements.
                assert got[0].ne(expected[0]).float().mean() < 0.01


class ChannelsFirst(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain, self.offset = nn.Parameter(torch.ones(4)), nn.Parameter(torch.zeros(1, 4, 1, 1))

    def forward(self, x):
        mean = x.mean(1, keepdim=True)
        x = (x - mean) / torch.sqrt((x - mean).pow(2).mean(1, keepdim=True) + EPS)
        return self.gain[:, None, None] * x + self.offset


class Shifted(nn.LayerNorm):
    def forward(self, x):
        return super().forward(x.flip(-1)) + 1


IMAGE = (3, 4, 2, 8)
NORMS = {
    "channels first": (ChannelsFirst, 1),
    "a subclass with its own forward": (lambda: Shifted(8), 1),
    "gate first": (lambda: of_transformers("mamba2", "MambaRMSNormGated")(8), 2),
    "gate last": (lambda: of_transformers("qwen3_next", "Qwen3NextRMSNormGated")(8), 2),
    "ConvNeXt's": (lambda: of_transformers("convnext", "ConvNextLayerNorm")(4, data_format="channels_first"), 1),
    "timm's LayerNorm": (lambda: timm.layers.LayerNorm(8), 1),
    "timm's LayerNorm2d": (lambda: timm.layers.LayerNorm2d(4), 1),
    "timm's RmsNorm": (lambda: timm.layers.RmsNorm(8), 1),
    "timm's RmsNorm2d": (lambda: timm.layers.RmsNorm2d(4), 1),
    "timm's BatchNormAct2d": (lambda: timm.layers.BatchNormAct2d(4), 1),
    "timm's GroupNormAct": (lambda: timm.layers.GroupNormAct(4, 2, act_layer=nn.SiLU), 1),
    "diffusers' RMSNorm": (lambda: diffusers.models.normalization.RMSNorm(8, 1e-6), 1),
    "diffusers' FP32LayerNorm": (lambda: diffusers.models.normalization.FP32LayerNorm(8), 1),
}


@pytest.mark.parametrize("layout", [torch.clone, last])
@pytest.mark.parametrize("name", NORMS)
def test_a_norm_of_any_library_keeps_its_results(name, layout, device):
    make, count = NORMS[name]
    theirs = randomised(make(), device, torch.float32)
    ours, inputs = swapped_copy(theirs), [layout(torch.randn(IMAGE, device=device)) for _ in range(count)]
    got, expected = trained(ours, *inputs), trained(theirs, *inputs)
    assert_near(got, expected, 1e-5)
    assert got[0].stride() == expected[0].stride()
    ran = operations(lambda: ours(*(x.contiguous() if name == "timm's RmsNorm" else x for x in inputs)))
    assert ran.count("norma::norm_forward") == 1 and not {"aten::mul", "aten::silu_", "aten::relu_"} & {*ran}


class Rms(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.eps, self.is_squared = nn.Parameter(torch.randn(8)), 1e-6, False

    def forward(self, x):
        y = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + self.eps * EPS * 1e6)
        return (y * y if self.is_squared else y) * self.weight


def test_it_follows_changes_after_the_swap(monkeypatch):
    theirs, x = Rms(), torch.randn(3, 8)
    ours = swapped_copy(theirs)
    for name, value in (("eps", 1e-6), ("eps", 0.5), ("weight", nn.Parameter(torch.randn(3, 1))), ("is_squared", True)):
        for model in (ours, theirs):
            setattr(model, name, copy.deepcopy(value))
        assert_near(trained(ours, x), trained(theirs, x), 1e-5)
    theirs = Rms()
    ours = swapped_copy(theirs)
    ours(x)
    monkeypatch.setitem(globals(), "EPS", 1.0)
    assert_near([ours(x)], [theirs(x)], 1e-5)


def inverse_rms(x):
    return torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6)


class Twice(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * inverse_rms(x)

    @staticmethod
    def backward(ctx, dy):
        return 2 * dy


def counted(self, x):
    calls.append(1)
    return x * inverse_rms(x)


def remembered(self, x):
    self.last = x
    return x * inverse_rms(x)


@pytest.mark.parametrize(
    ("forward", "reason"),
    [
        (lambda self, x: x * inverse_rms(x).detach(), "calls detach"),
        (lambda self, x: Twice.apply(x), "has a gradient of its own"),
        (lambda self, x: x * inverse_rms(x) * 2, "multiplies a norm by something else"),
        (lambda self, x: x / (x.square().mean(-1, keepdim=True).sqrt() + 1e-6), "returns something else"),
        (lambda self, x: (x - x.mean(-1, True)) * torch.rsqrt(x.var(-1, keepdim=True) + 1e-6), "unbiased"),
        (lambda self, x: x * inverse_rms(x) if x.shape[0] < 9 else x, "depends on the sizes"),
        (lambda self, x: x * inverse_rms(x) if x.sum(0, True) else x, "branches on a tensor's values"),
        (lambda self, x: x * inverse_rms(x) if torch.is_grad_enabled() else x, "depends on is_grad_enabled"),
        (lambda self, x: x.mul_(inverse_rms(x)), "calls mul_"),
        (counted, "uses the global calls"),
        (remembered, "changes last"),
    ],
)
def test_what_is_not_proven_equal_is_left_with_its_reason(forward, reason):
    cls = type("AlmostNorm", (nn.Module,), {"forward": forward})
    norm = cls()
    swapped = norma_torch.swap(norm)
    assert swapped == [] and reason in swapped.left[""] and type(norm) is cls
    assert calls == []


def test_other_modules_that_are_left():
    patched = nn.LayerNorm(4)
    patched.forward = lambda x: F.layer_norm(x, [4])
    model = nn.Sequential(patched, nn.SyncBatchNorm(4), nn.LazyBatchNorm1d(), nn.Linear(4, 4), norma_torch.LayerNorm(4))
    classes = [type(module) for module in model.modules()]
    swapped = norma_torch.swap(model)
    assert swapped == [] and [*swapped.left] == ["0", "1", "2"]
    assert all(type(module) is cls for module, cls in zip(model.modules(), classes, strict=True))
    with pytest.raises(TypeError, match="swap: got dict, but needs a torch.nn.Module"):
        norma_torch.swap({})


def test_a_source_file_that_has_changed_is_not_used(tmp_path, monkeypatch):
    source = "import torch\nclass Norm(torch.nn.Module):\n"
    source += " def forward(self, x): return torch.nn.functional.rms_norm(x, [4]) + 1\n"
    (tmp_path / "edited.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    norm = importlib.import_module("edited").Norm()
    (tmp_path / "edited.py").write_text(source.replace("+ 1", "- 1"))
    assert norma_torch.swap(norm) == []
    assert norm(torch.zeros(2, 4)).eq(1).all()
