"""What `swap` keeps as it is."""

import copy
import io
import pathlib
import warnings

import norma_torch
import pytest
import torch
import torch.nn.functional as F
import torchvision
import transformers
from support import assert_near, last, operations, randomised, swapped_copy, trained, with_gradients
from torch import nn
from torch.nn.utils import parametrizations, parametrize
from transformers.models.llama.modeling_llama import LlamaRMSNorm


class Plain(nn.LayerNorm):
    pass


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


def old_weight_norm(module):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        return nn.utils.weight_norm(module)


MODULES = {
    "LayerNorm": (lambda: nn.LayerNorm((4, 5)), (3, 4, 5)),
    "LayerNorm without bias": (lambda: nn.LayerNorm(5, bias=False), (3, 5)),
    "subclass": (lambda: Plain(5), (3, 5)),
    "RMSNorm": (lambda: nn.RMSNorm(5), (3, 5)),
    "RMSNorm without weight": (lambda: nn.RMSNorm(5, 0.1, False), (3, 5)),
    "GroupNorm": (lambda: nn.GroupNorm(2, 4), (3, 4, 5)),
    "BatchNorm1d": (lambda: nn.BatchNorm1d(4), (6, 4)),
    "BatchNorm2d": (lambda: nn.BatchNorm2d(4, momentum=None), (3, 4, 2, 5)),
    "BatchNorm3d": (lambda: nn.BatchNorm3d(4, affine=False, track_running_stats=False), (3, 4, 2, 2, 5)),
    "InstanceNorm1d": (lambda: nn.InstanceNorm1d(4), (4, 5)),
    "InstanceNorm2d": (lambda: nn.InstanceNorm2d(4, affine=True, track_running_stats=True), (3, 4, 2, 5)),
    "InstanceNorm3d": (lambda: nn.InstanceNorm3d(4, affine=True), (3, 4, 2, 2, 5)),
    "old hook": (lambda: old_weight_norm(nn.Conv1d(4, 6, 3)), (3, 4, 5)),
    "weight_norm": (lambda: parametrizations.weight_norm(nn.Conv1d(4, 6, 3)), (3, 4, 5)),
    "weight_norm of axis 2": (lambda: parametrizations.weight_norm(nn.Conv1d(4, 6, 3), dim=2), (3, 4, 5)),
    "weight_norm of all": (lambda: parametrizations.weight_norm(nn.Linear(4, 6), dim=None), (3, 4)),
}


@pytest.mark.parametrize("name", MODULES)
def test_each_module_keeps_its_results_and_its_state(name, device):
    make, shape = MODULES[name]
    # On a GPU, PyTorch's weight norm takes its square root in f32 even for f64.
    theirs, ours = randomised(make(), "cpu"), make().to(device, torch.float64)
    ours.load_state_dict(theirs.state_dict())
    parameters, old_class = list(ours.parameters()), type(ours)
    assert norma_torch.swap(ours) == ["parametrizations.weight.0" if "weight_norm" in name else ""]
    assert norma_torch.swap(ours) == []
    assert isinstance(ours, old_class) and repr(ours) == repr(theirs)
    assert list(ours.state_dict()) == list(theirs.state_dict())
    assert all(a is b for a, b in zip(parameters, ours.parameters(), strict=True))
    for step, training in enumerate((True, True, False)):
        x = torch.randn(shape, dtype=torch.float64, device=device) + 3
        x, got = last(x) if step == 1 and x.dim() == 4 else x, []
        ran = operations(lambda x=x, got=got, training=training: got.extend(trained(ours.train(training), x)))
        assert ran.count("norma::norm_backward") == 1 or not training or name == "InstanceNorm2d"  # which tracks
        assert_near(got, trained(theirs.train(training), x.cpu().contiguous()), 1e-11)
    norma_torch.unswap(ours)
    assert "norma::norm_forward" not in operations(lambda: ours.train()(x))
    assert type(ours) is old_class or parametrize.is_parametrized(ours)


def layouts(shape, device):
    x = torch.randn(shape, device=device)
    yield from (x, x.mT.contiguous().mT, x.transpose(0, 1).contiguous().transpose(0, 1), x[:1].expand(shape))
    yield from (
        x.movedim(1, -1).contiguous().movedim(-1, 1),
        torch.cat((x, x), -1)[..., : shape[-1]],
        torch.cat((x, x))[::2],
    )


@pytest.mark.parametrize("name", [*MODULES, "Llama"])
def test_any_input_gives_pytorchs_strides_and_under_autocast_its_dtype(name, device):
    make, shape = (lambda: LlamaRMSNorm(5), (3, 4, 2, 5)) if name == "Llama" else MODULES[name]
    theirs, ours = randomised(make(), device, torch.float32), make().to(device)
    ours.load_state_dict(theirs.state_dict())
    norma_torch.swap(ours)
    for x in layouts(shape, device):
        for dtype in (None, torch.float32, torch.bfloat16):
            with torch.autocast(device, torch.bfloat16, dtype is not None):
                got, expected = ours(x.to(dtype)), theirs(x.to(dtype))
            assert (got.dtype, got.stride()) == (expected.dtype, expected.stride())
            assert_near([got], [expected], 1e-5 if dtype is None else 2**-6)


@pytest.mark.parametrize("make", [lambda: nn.LayerNorm(8), lambda: nn.BatchNorm1d(8), lambda: LlamaRMSNorm(8)])
def test_parameters_and_buffers_may_lie_at_an_odd_address(make):
    theirs = randomised(make(), "cpu", torch.float32)
    ours, x = swapped_copy(theirs), torch.randn(3, 8)
    for tensor in (*ours.parameters(), *ours.buffers()):
        odd = torch.frombuffer(bytearray(tensor.nbytes + 1), dtype=tensor.dtype, offset=1)
        tensor.data = odd.view(tensor.shape).copy_(tensor.detach())
    assert_near(trained(ours, x), trained(theirs, x), 1e-5)


def test_16_bit_running_statistics_do_not_overflow(device):
    norm = swapped_copy(nn.BatchNorm1d(3).to(device, torch.float16))
    norm(torch.tensor([[300.0], [-300.0]], device=device).half().repeat(2, 3))
    assert norm.running_var.eq(12000).all()


@pytest.mark.parametrize("name", ["LayerNorm", "GroupNorm", "BatchNorm1d"])
def test_misuse_gets_pytorchs_error(name):
    theirs, errors = MODULES[name][0](), []
    for model in (theirs, swapped_copy(theirs)):
        with pytest.raises(RuntimeError) as error:
            model(torch.randn(3, 7))
        errors.append(str(error.value))
    assert errors[0] == errors[1]


def test_a_patched_function_is_still_called(monkeypatch):
    norm = swapped_copy(nn.LayerNorm(4))
    monkeypatch.setattr(F, "layer_norm", lambda x, *others: x + 1)
    assert norm(torch.zeros(3, 4)).eq(1).all()


def network():
    layers = (
        nn.Conv2d(3, 4, 1),
        nn.BatchNorm2d(4),
        nn.ReLU(),
        nn.GroupNorm(2, 4),
        nn.SiLU(),
        nn.LayerNorm(5),
        LlamaRMSNorm(5),
    )
    return randomised(nn.Sequential(*layers), "cpu", torch.float32)


def test_fx_sees_the_same_graph():
    for theirs in (network(), torchvision.models.resnet18().double()):
        assert torch.fx.symbolic_trace(swapped_copy(theirs)).code == torch.fx.symbolic_trace(theirs).code
    extract, x = torchvision.models.feature_extraction.create_feature_extractor, torch.randn(2, 3, 64, 64).double()
    got, expected = (extract(model, ["layer1.0.bn1", "layer4"])(x) for model in (swapped_copy(theirs), theirs))
    assert_near(got.values(), expected.values(), 1e-9)


@pytest.mark.parametrize("training", [False, True])
def test_fuse_modules(training):
    theirs, x = network().train(training), torch.randn(2, 3, 4, 5)
    fuse = torch.ao.quantization.fuse_modules_qat if training else torch.ao.quantization.fuse_modules
    assert_near([fuse(swapped_copy(theirs), [["0", "1", "2"]])(x)], [theirs(x)], 1e-4)


@pytest.mark.parametrize("strict", [False, True])
def test_export_with_a_dynamic_height_needs_only_pytorch(strict):
    theirs, x = network().eval(), last(torch.randn(2, 3, 9, 5))
    example, shapes = last(torch.randn(2, 3, 4, 5)), [{2: torch.export.Dim("height", min=2)}]
    program = torch.export.export(swapped_copy(theirs), (example,), dynamic_shapes=shapes, strict=strict)
    assert "ops.norma" not in program.graph_module.code
    assert_near([program.module()(x)], [theirs(x)], 1e-5)


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this PyTorch has no TorchScript")
def test_script_and_trace():
    theirs, x = network()[:-1].eval(), torch.randn(2, 3, 4, 5)
    for model in (torch.jit.script(swapped_copy(theirs)), torch.jit.trace(swapped_copy(theirs), x * 2)):
        assert_near([model(x)], [theirs(x)], 1e-5)


def test_compiled_autograd():
    theirs, x = network(), torch.randn(2, 3, 4, 5)
    ours = swapped_copy(theirs)
    loss = ours(x).sin().sum()
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager", fullgraph=True)):
        loss.backward()
    theirs(x).sin().sum().backward()
    assert_near([p.grad for p in ours.parameters()], [p.grad for p in theirs.parameters()], 1e-4)


def test_per_sample_gradients():
    theirs, x = network().eval(), torch.randn(3, 1, 3, 4, 5)

    def per_sample(model):
        def loss(parameters, x):
            return torch.func.functional_call(model, parameters, x).sin().sum()

        return torch.func.vmap(torch.func.grad(loss), (None, 0))(dict(model.named_parameters()), x).values()

    assert_near(per_sample(swapped_copy(theirs)), per_sample(theirs), 1e-5)


def test_convert_sync_batchnorm():
    theirs, x = network().eval(), torch.randn(2, 3, 4, 5)
    assert_near([nn.SyncBatchNorm.convert_sync_batchnorm(swapped_copy(theirs))(x)], [theirs(x)], 1e-5)


def test_a_parametrized_norm_can_lose_its_parametrization():
    norm, x = parametrize.register_parametrization(nn.LayerNorm(4), "weight", nn.Softplus()), torch.randn(3, 4)
    expected = norm(x)
    assert norma_torch.swap(norm) == [""]
    assert_near([norm(x)], [expected], 1e-5)
    parametrize.remove_parametrizations(norm, "weight")
    assert operations(lambda: norm(x)) == ["norma::norm_forward"]


def test_the_copy_of_a_parametrized_norm_is_swapped_alone():
    theirs = parametrize.register_parametrization(nn.LayerNorm(4), "weight", nn.Softplus())
    swapped_copy(theirs)
    assert "norma::norm_forward" not in operations(lambda: theirs(torch.randn(3, 4)))


def test_hooks_stay():
    norm = nn.RMSNorm(4)
    norm.register_forward_pre_hook(lambda module, inputs: inputs[0] * 0)
    norm.register_forward_hook(lambda module, inputs, y: y + 7)
    norma_torch.swap(norm)
    assert norm(torch.randn(3, 4)).eq(7).all()


def test_a_swapped_model_can_be_copied_and_pickled():
    llama = LlamaRMSNorm(5)
    model, x = Residual(nn.GroupNorm(2, 4), nn.SiLU(), Plain(5), llama), torch.randn(3, 4, 5)
    norma_torch.swap(randomised(model, "cpu", torch.float32))
    file = io.BytesIO()
    torch.save(model, file)
    for other in (copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        assert all(type(a) is type(b) for a, b in zip(other.modules(), model.modules(), strict=True))
        assert torch.equal(other(x), model(x))


def test_a_model_that_version_0_1_pickled_opens():
    stored = torch.load(pathlib.Path(__file__).with_name("swapped-0.1.pt"), weights_only=False)
    assert_near([stored["model"](stored["x"])], [stored["y"]], 1e-5)


SMALL = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 50}


@pytest.mark.parametrize(
    ("config", "norms"),
    [
        (transformers.LlamaConfig(**SMALL), 5),
        (transformers.BertConfig(**SMALL, hidden_dropout_prob=0, attention_probs_dropout_prob=0), 5),
        (transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], layer_type="basic"), 6),
    ],
    ids=["llama", "bert", "resnet"],
)
def test_whole_models_keep_their_outputs_and_gradients(config, norms, device):
    theirs = transformers.AutoModel.from_config(config).to(device).train()
    ours = copy.deepcopy(theirs)
    assert sum("norm" in name.lower() for name in norma_torch.swap(ours)) == norms
    x = (torch.randn(4, 3, 32, 32) if config.model_type == "resnet" else torch.randint(50, (2, 9))).to(device)
    got, expected = (
        with_gradients(lambda x, m=m: m(x).last_hidden_state, [x], m.parameters()) + list(m.buffers())
        for m in (ours, theirs)
    )
    assert_near(got, expected, 1e-5)
