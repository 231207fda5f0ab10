"""The package's own modules."""

import copy
import pickle

import norma_torch
import pytest
import timm.layers
import torch
from support import assert_near, operations, randomised, trained
from torch import nn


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


def test_the_sequential_fuses_an_activation(device):
    model, x = (
        norma_torch.Sequential(norma_torch.GroupNorm(2, 4), nn.SiLU()).to(device),
        torch.randn(3, 4, 5, device=device),
    )
    assert operations(lambda: model(x)) == ["norma::norm_forward"]
    assert_near([model(x)], [nn.functional.silu(nn.functional.group_norm(x, 2))], 1e-5)


@pytest.mark.parametrize("convert", [nn.SyncBatchNorm.convert_sync_batchnorm, timm.layers.freeze_batch_norm_2d])
def test_a_converted_batch_norm_keeps_its_activation_and_its_keys(convert):
    ours = nn.Sequential(norma_torch.BatchNorm2d(4, activation="relu")).eval()
    theirs, x = randomised(nn.Sequential(nn.BatchNorm2d(4), nn.ReLU()), "cpu", torch.float32), torch.randn(3, 4, 2, 5)
    theirs(x)
    ours.load_state_dict(theirs.eval().state_dict())
    ours, theirs = convert(ours), convert(theirs)
    assert_near([ours(x)], [theirs(x)], 1e-5)
    assert list(ours.state_dict()) == list(theirs.state_dict())
    assert dict(ours.named_parameters()).keys() == dict(theirs.named_parameters()).keys()


def test_a_batch_norm_with_an_activation_acts_as_one_without(device):
    theirs = randomised(nn.Sequential(nn.BatchNorm1d(4, momentum=0.5), nn.ReLU()), device)
    ours = nn.Sequential(norma_torch.BatchNorm1d(4, activation="relu")).to(device, torch.float64)
    ours.load_state_dict(copy.deepcopy(theirs.state_dict()), assign=True)
    ours[0].momentum = 0.5
    x = torch.randn(6, 4, dtype=torch.float64, device=device)
    copies = [ours, copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))]
    expected = trained(theirs, x)
    for model in copies:
        assert_near(trained(model, x), expected, 1e-11)
    ours[0].reset_running_stats()
    assert ours[0].running_var.eq(1).all() and ours[0].num_features == 4
    assert ours.load_state_dict({}, strict=False).missing_keys == theirs.load_state_dict({}, strict=False).missing_keys
