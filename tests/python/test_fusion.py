"""What a swapped norm does for the layers after it."""

import copy

import diffusers
import norma_torch
import pytest
import timm
import torch
import torch.nn.functional as F
from support import assert_near, last, operations, randomised, swapped_copy, trained, with_gradients
from torch import nn


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


class Features(nn.Sequential):
    def forward(self, x):
        return sum(x := layer(x) for layer in self)


def silus(call):
    return sum(name in ("aten::silu", "aten::silu_") for name in operations(call))


@pytest.mark.parametrize("container", [nn.Sequential, Residual, Features])
def test_a_silu_is_fused_only_where_nothing_sees_its_input(container, device):
    shared = nn.GroupNorm(2, 4)
    theirs = randomised(container(shared, nn.SiLU(inplace=container is Residual), nn.Conv2d(4, 4, 1), shared), device)
    ours, x = copy.deepcopy(theirs), torch.randn(3, 4, 2, 5, dtype=torch.float64, device=device)
    assert norma_torch.swap(ours) == (["0"] if container is Features else ["0", "1"])
    assert_near(trained(ours, x), trained(theirs, x), 1e-11)
    assert silus(lambda: ours(x)) == (container is Features)
    assert_near([ours[:1](x)], [theirs[:1](x)], 1e-11)

    seen = []
    for model in (ours, theirs):
        model[0].register_forward_hook(lambda module, inputs, y: seen.append(y.clone()))
        model(x)
    assert_near(seen[:2], seen[2:], 1e-11)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.act, self.drop, self.conv = nn.GroupNorm(2, 4), nn.SiLU(), nn.Dropout(0.0), nn.Conv2d(4, 4, 1)


class Nested(Block):
    def forward(self, x):
        return self.conv(F.silu(self.drop(self.norm(x)), inplace=True))


class Branches(Block):
    def forward(self, x, skips=False):
        if skips:
            h = x
        else:
            h = self.norm(x)
        h = self.act(h)
        if self.conv is not None:
            h = self.conv(h)
        return h


class Loop(Block):
    def forward(self, x):
        for _ in range(2):
            x = self.norm(x)
            x = self.act(x)
        return x


class ReadAgain(Block):
    def forward(self, x):
        h = self.norm(x)
        y = self.act(h)
        return self.conv(self.act(self.norm(y))) + h


class ChangesInput(Block):
    def forward(self, x):
        x = x.detach().clone()
        with torch.no_grad():
            h = self.norm(x)
        x[0] += 1
        h = self.act(h)
        return self.act(self.norm(x)) + h


class Captured(Block):
    def forward(self, x):
        h = self.norm(x)
        h = self.act(h)
        return (lambda: h)() + self.act(self.norm(x))


class BoundInOneBranch(Block):
    def forward(self, x):
        if self.conv is None:
            h = self.norm(x)
        x = self.act(self.norm(x))
        return x if self.conv is not None else h


@pytest.mark.parametrize(
    ("block", "left"),
    [(Nested, 0), (Branches, 0), (Loop, 0), (ReadAgain, 1), (ChangesInput, 1), (Captured, 1), (BoundInOneBranch, 0)],
)
def test_a_forward_keeps_its_meaning(block, left, device):
    theirs, x = randomised(block(), device), torch.randn(3, 4, 2, 5, dtype=torch.float64, device=device)
    ours = swapped_copy(theirs)
    assert_near(trained(ours, x), trained(theirs, x), 1e-11)
    assert silus(lambda: ours(x)) == left
    compiled = torch.compile(ours, backend="aot_eager", fullgraph=True)
    assert_near(trained(compiled, last(x)), trained(theirs, x), 1e-11)


class Modulated(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.factors = nn.LayerNorm(8), nn.Linear(8, 16)

    def forward(self, x):
        scale, shift = self.factors(x[:, 0]).chunk(2, 1)
        x = self.norm(x) * (1 + scale[:, None]) + shift[:, None]
        h = self.norm(x)
        h = h * (1 + scale[:, None]) + shift[:, None]
        return self.norm(h) * (1 + scale[0]) + 2


def test_a_layer_norm_takes_each_samples_scale_and_shift(device):
    theirs, x = randomised(Modulated(), device), torch.randn(3, 5, 8, dtype=torch.float64, device=device)
    ours = swapped_copy(theirs)
    assert_near(trained(ours, x), trained(theirs, x), 1e-11)
    assert operations(lambda: ours(x)).count("aten::mul") == 1
    assert_near(trained(torch.compile(ours, backend="aot_eager", fullgraph=True), x), trained(theirs, x), 1e-11)
    with torch.autocast(device, torch.bfloat16):
        for dtype in (torch.float32, torch.bfloat16):
            assert ours.float()(x.to(dtype)).dtype == theirs.float()(x.to(dtype)).dtype


def test_a_layer_that_is_replaced_or_turned_on_after_the_swap_counts():
    theirs, x = randomised(Nested(), "cpu"), torch.randn(3, 4, 2, 5, dtype=torch.float64)
    ours, results = swapped_copy(theirs), []
    for model in (ours, theirs):
        torch.manual_seed(1)
        model.drop.p = 0.5
        results.append(model(x))
        model.drop = nn.Tanh()
        results.append(model(x))
    assert_near(results[:2], results[2:], 1e-11)


class TwoReaders(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x):
        return self.a(x) * self.b(x)


@pytest.mark.parametrize(
    ("reader", "is_rounded"),
    [
        (lambda: nn.Linear(8, 8), True),
        (lambda: timm.layers.Mlp(8), True),
        (lambda: timm.layers.Attention(8, 2), True),
        (TwoReaders, False),
        (nn.Tanh, False),
    ],
)
def test_under_autocast_the_result_is_rounded_only_for_a_reader_that_would_round_it(reader, is_rounded, device):
    theirs, x = nn.Sequential(nn.LayerNorm(8), reader()).to(device), torch.randn(2, 3, 8, device=device)
    ours, dtypes = swapped_copy(theirs), []
    with torch.autocast(device, torch.bfloat16):
        assert_near(trained(ours, x), trained(theirs, x), 2**-7)
        node = ours(x).grad_fn
    nodes = [node]
    for node in nodes:
        nodes.extend(after for after, _ in node.next_functions if after is not None)
        dtypes += [node._input_metadata[0].dtype] if "Norm" in node.name() else []
    assert {*dtypes} == {torch.bfloat16 if is_rounded else torch.float32}


def decoder():
    blocks = {"down_block_types": ("DownEncoderBlock2D",) * 2, "up_block_types": ("UpDecoderBlock2D",) * 2}
    return diffusers.AutoencoderKL(block_out_channels=(8, 8), norm_num_groups=2, **blocks).decoder


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(
    ("make", "shape", "gone"),
    [
        (decoder, (2, 4, 4, 4), {"aten::silu", "aten::group_norm"}),
        (lambda: timm.create_model("resnet18", channels=(8, 8, 8, 8)), (4, 3, 64, 64), {"aten::batch_norm"}),
        (lambda: timm.create_model("test_efficientnet"), (4, 3, 64, 64), {"aten::batch_norm"}),
        (lambda: timm.create_model("test_vit", img_size=32), (2, 3, 32, 32), {"aten::layer_norm"}),
        (lambda: timm.create_model("test_convnext"), (2, 3, 32, 32), {"aten::layer_norm"}),
    ],
    ids=["decoder", "resnet", "efficientnet", "vit", "convnext"],
)
def test_whole_models(make, shape, gone, layout, device):
    theirs = make().to(device, torch.float64, memory_format=layout)
    ours, x = swapped_copy(theirs), torch.randn(shape, device=device).to(torch.float64, memory_format=layout)
    got, expected = (with_gradients(m, [x], m.parameters()) + [*m.buffers()] for m in (ours, theirs))
    assert_near(got, expected, 1e-9)
    assert got[0].stride() == expected[0].stride()
    assert not gone & {*operations(lambda: ours(x))}
    classes = [type(module) for module in theirs.modules()]
    norma_torch.unswap(ours)
    assert all(type(module) is cls for module, cls in zip(ours.modules(), classes, strict=True))
