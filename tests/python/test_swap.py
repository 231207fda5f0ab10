import copy
import importlib
import io
import pathlib
import re

import norma_torch
import pytest
import torch
import transformers
from norma_torch._transformers import FORWARDS
from support import FLOATS, TOLERANCE, Kernels, assert_near, last, with_gradients
from torch import nn
from torch.nn.utils import parametrizations, parametrize


class Plain(nn.LayerNorm):
    pass


class Own(nn.LayerNorm):
    def forward(self, x):
        return super().forward(x) + 1


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


class Features(nn.Sequential):
    def forward(self, x):
        return sum(x := layer(x) for layer in self)


def randomised(model, device, dtype=torch.float64):
    for parameter in model.parameters():
        nn.init.normal_(parameter, 0.5, 0.3)
    return model.to(device, dtype)


def trained(model, x):
    return with_gradients(model, [x], model.parameters()) + list(model.buffers())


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
        with Kernels() as calls:
            got = trained(ours.train(training), last(x) if step == 1 and x.dim() == 4 else x)
        assert calls.backward == 1 or not training
        assert_near(got, trained(theirs.train(training), x.cpu()), 1e-11)


def test_an_evaluation_may_wait_for_its_backward_pass_while_the_statistics_change(device):
    norm, x = norma_torch.BatchNorm1d(4, device=device), torch.randn(6, 4, device=device)
    (norm.eval()(x) + norm.train()(x)).sum().backward()
    assert norm.bias.grad.eq(12).all()


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("kind", [norma_torch.BatchNorm1d, norma_torch.InstanceNorm1d])
def test_running_statistics_in_bf16_do_not_stall(kind, compiled, device):
    norm = kind(4, track_running_stats=True).to(device, torch.bfloat16)
    call = torch.compile(norm, backend="aot_eager", fullgraph=True) if compiled else norm
    x = torch.tensor([99, 101], dtype=torch.bfloat16, device=device).repeat(3, 4, 1)
    for _ in range(100):
        call(x)
    assert norm.running_mean.dtype is torch.bfloat16 and norm.running_mean.eq(100).all()
    norm.reset_running_stats()
    call(x)
    assert norm.running_mean.eq(10).all()


def test_the_modules_take_options(device):
    x, scale = torch.randn(3, 4, 5, device=device), torch.randn(3, 1, 5, device=device)
    plain = nn.functional.layer_norm(x, [5])
    norm = norma_torch.LayerNorm(5, device=device, memory_efficient=True)
    assert_near([norm(x, scale=scale)], [plain * (1 + scale)], 1e-5)
    assert_near([norma_torch.RMSNorm(5, device=device)(x, weight_offset=1)], [2 * nn.functional.rms_norm(x, [5])], 1e-5)
    assert norma_torch.GroupNorm(2, 4, device=device, activation="relu")(x).min() == 0
    assert norma_torch.BatchNorm1d(4, device=device, activation="relu")(x).min() == 0


def test_a_forward_of_its_own_is_left_alone():
    patched = nn.LayerNorm(4)
    patched.forward = lambda x: x
    model = nn.Sequential(Own(4), patched, nn.SyncBatchNorm(4), nn.LazyBatchNorm1d())
    classes = [type(module) for module in model.modules()]
    assert norma_torch.swap(model) == []
    assert [type(module) for module in model.modules()] == classes
    with pytest.raises(TypeError, match="swap: got dict, but needs a torch.nn.Module"):
        norma_torch.swap({})


def test_a_parametrized_norm_can_lose_its_parametrization():
    norm, x = parametrize.register_parametrization(nn.LayerNorm(4), "weight", nn.Softplus()), torch.randn(3, 4)
    expected = norm(x)
    assert norma_torch.swap(norm) == [""]
    assert_near([norm(x)], [expected], 1e-5)
    assert type(parametrize.remove_parametrizations(norm, "weight")) is norma_torch.LayerNorm


class Silus(torch.overrides.TorchFunctionMode):
    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.count += function is nn.functional.silu
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("container", [nn.Sequential, Residual, Features])
def test_a_silu_is_fused_only_where_nothing_sees_its_input(container, device):
    shared = nn.GroupNorm(2, 4)
    theirs = randomised(container(shared, nn.SiLU(inplace=container is Residual), nn.Conv2d(4, 4, 1), shared), device)
    ours, x = copy.deepcopy(theirs), torch.randn(3, 4, 2, 5, dtype=torch.float64, device=device)
    assert norma_torch.swap(ours) == ["0", "1"]
    with Silus() as silus:
        assert_near(trained(ours, x), trained(theirs, x), 1e-11)
    assert silus.count == 1 + (container is Features)
    assert_near([ours[:1](x)], [theirs[:1](x)], 1e-11)

    seen = []
    for model in (ours, theirs):
        model[0].register_forward_hook(lambda module, inputs, y: seen.append(y.clone()))
        model(x)
    assert_near(seen[:2], seen[2:], 1e-11)


def test_hooks_stay():
    norm = nn.RMSNorm(4)
    norm.register_forward_pre_hook(lambda module, inputs: inputs[0] * 0)
    norm.register_forward_hook(lambda module, inputs, y: y + 7)
    norma_torch.swap(norm)
    assert norm(torch.randn(3, 4)).eq(7).all()


def test_a_swapped_model_can_be_copied_and_pickled():
    llama = transformers.models.llama.modeling_llama.LlamaRMSNorm(5)
    model, x = Residual(nn.GroupNorm(2, 4), nn.SiLU(), Plain(5), llama), torch.randn(3, 4, 5)
    norma_torch.swap(randomised(model, "cpu", torch.float32))
    file = io.BytesIO()
    torch.save(model, file)
    for other in (copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        assert [type(module) for module in other.modules()] == [type(module) for module in model.modules()]
        assert torch.equal(other(x), model(x))


def transformers_classes():
    for file in pathlib.Path(transformers.__file__).parent.glob("models/*/modeling_*.py"):
        for name in set(re.findall(r"^class (\w+Norm)\(", file.read_text(), re.MULTILINE)) & set(FORWARDS):
            yield getattr(importlib.import_module(f"transformers.models.{file.parent.name}.{file.stem}"), name)


def test_each_class_of_transformers_keeps_its_rounding(device):
    classes = list(transformers_classes())
    assert {cls.__name__ for cls in classes} == set(FORWARDS)
    for cls in classes:
        for dtype in FLOATS[1:]:
            for weight_dtype in (dtype, torch.float32, torch.bfloat16):
                theirs = randomised(cls(64), device, weight_dtype)
                ours, x = copy.deepcopy(theirs), torch.randn(32, 64).to(device, dtype)
                assert norma_torch.swap(ours) == [""]
                got, expected = trained(ours, x), trained(theirs, x)
                assert [t.dtype for t in got] == [t.dtype for t in expected], cls
                # Both sides round, and Transformers rounds each step of its backward pass.
                assert_near(got, expected, 4 * max(TOLERANCE[dtype], TOLERANCE[weight_dtype]))
                if got[0].element_size() == 2:
                    # The other order of rounding changes about a quarter of the elements.
                    assert got[0].ne(expected[0]).float().mean() < 0.01, cls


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
    assert len(norma_torch.swap(ours)) == norms
    x = (torch.randn(4, 3, 32, 32) if config.model_type == "resnet" else torch.randint(50, (2, 9))).to(device)
    got, expected = (
        with_gradients(lambda x, m=m: m(x).last_hidden_state, [x], m.parameters()) + list(m.buffers())
        for m in (ours, theirs)
    )
    assert_near(got, expected, 1e-5)
