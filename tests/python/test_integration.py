"""The package with the rest of PyTorch."""

import copy
import os
import pathlib
import re
import subprocess
import sys

import norma_torch
import norma_torch.functional as N
import pytest
import torch
from support import ALL_FORMS, Kernels, assert_near, draw, last, operations, with_gradients
from torch import nn
from torch.utils.checkpoint import checkpoint


def models(device):
    """A model with every kind of norm, swapped and not."""
    theirs = nn.Sequential(
        nn.GroupNorm(2, 4),
        nn.SiLU(),
        nn.BatchNorm2d(4),
        nn.LeakyReLU(0.5, inplace=True),
        nn.InstanceNorm2d(4, affine=True),
        nn.LayerNorm(8),
        nn.RMSNorm(8),
        nn.utils.parametrizations.weight_norm(nn.Linear(8, 8)),
    ).to(device)
    ours = copy.deepcopy(theirs)
    assert len(norma_torch.swap(ours)) == 7
    return ours, theirs


def trained(call, model, x):
    return with_gradients(call, [x], model.parameters()) + list(model.buffers())


class Arguments(Kernels):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "norma":
            self.calls.append((operator, args))
        return operator(*args, **(kwargs or {}))


@pytest.mark.parametrize(
    "name",
    [
        "layer",
        "rms, strided",
        "add, from y",
        "l2",
        "normalize",
        "weight",
        "group, last, silu",
        "group, masked",
        "batch, last",
        "scaled branch",
        "gate",
        "rotary",
        "over channels",
        "group, modulated",
    ],
)
def test_opcheck(name, device):
    with Arguments() as seen:
        with_gradients(ALL_FORMS[name].ours, draw(ALL_FORMS[name], torch.bfloat16, device))
    assert len(seen.calls) == 2
    for (operator, args), is_forward in zip(seen.calls, (True, False), strict=True):
        args = [a.detach().requires_grad_(is_forward and a.requires_grad) if torch.is_tensor(a) else a for a in args]
        torch.library.opcheck(torch.ops.norma.norm.default if is_forward else operator, args)
        if is_forward:
            torch.library.opcheck(operator, [a.detach() if torch.is_tensor(a) else a for a in args])


def backward_passes(call):
    return operations(call).count("norma::norm_backward")


def test_every_form_compiles_as_one_graph(device):
    counts = [len(form.shapes) for form in ALL_FORMS.values()]

    def all_forms(*tensors):
        results, start = (), 0
        for form, count in zip(ALL_FORMS.values(), counts, strict=True):
            y = form.ours(*tensors[start : start + count])
            results, start = results + (y if isinstance(y, tuple) else (y,)), start + count
        return results

    tensors = [t for form in ALL_FORMS.values() for t in draw(form, torch.float32, device)]
    compiled = torch.compile(all_forms, fullgraph=True, backend="aot_eager")
    assert_near(with_gradients(compiled, tensors), with_gradients(all_forms, tensors), 1e-5)
    assert backward_passes(lambda: with_gradients(compiled, tensors)) == len(ALL_FORMS) - 1  # one uses only the sum


@pytest.mark.parametrize(("backend", "layout"), [("inductor", last), ("aot_eager", torch.clone)])
def test_a_compiled_model_takes_new_shapes_without_compiling_again(backend, layout, device):
    ours, theirs = models(device)
    compiled = torch.compile(lambda x: ours(x), fullgraph=True, dynamic=True, backend=backend)
    for batch, height in ((3, 5), (6, 7), (9, 3)):
        x = layout(torch.randn(batch, 4, height, 8, device=device))
        with torch.compiler.set_stance("default" if batch == 3 else "fail_on_recompile"):
            assert_near(trained(compiled, ours, x), trained(theirs, theirs, x.contiguous()), 1e-4)
    # Inductor fuses all but the GroupNorm of channels-last images well.
    assert backward_passes(lambda: trained(compiled, ours, x)) == (layout is last)


def test_autocast_keeps_the_inputs_dtype_and_the_f32_weight(device):
    norm, x = norma_torch.LayerNorm(8, device=device), torch.randn(3, 8, device=device)
    nn.init.normal_(norm.weight)
    for dtype in (torch.float32, torch.bfloat16):
        with torch.autocast(device, torch.bfloat16):
            got = trained(norm, norm, x.to(dtype))
        assert (got[0].dtype, got[2].dtype) == (dtype, torch.float32)
        assert all(map(torch.equal, got, trained(norm, norm, x.to(dtype))))


def test_inference_mode(device):
    (ours, theirs), x = models(device), torch.randn(3, 4, 5, 8, device=device)
    with torch.inference_mode():
        assert_near([ours(x), *ours.buffers()], [theirs(x), *theirs.buffers()], 1e-4)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_activation_checkpointing(use_reentrant, device):
    ours, _ = models(device)
    plain, x = copy.deepcopy(ours), torch.randn(3, 4, 5, 8, device=device, requires_grad=True)
    checkpoint(ours, x, use_reentrant=use_reentrant).sin().sum().backward()
    plain(x).sin().sum().backward()
    assert_near([p.grad for p in ours.parameters()], [p.grad for p in plain.parameters()], 1e-6)


def test_ddp_fsdp_and_dtensor(device, tmp_path):
    script, ranks = pathlib.Path(__file__).with_name("ranks.py"), 2 if device == "cpu" else 1
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    processes = [
        subprocess.Popen([sys.executable, script, device, tmp_path / "store", str(rank), str(ranks)], env=environment)
        for rank in range(ranks)
    ]
    try:
        assert [process.wait(200) for process in processes] == [0] * ranks
    finally:
        for process in processes:
            process.kill()


def test_it_keeps_to_pytorchs_threads_and_needs_only_its_own_libraries():
    program = """
import os, threading, torch, norma_torch
x, started = torch.randn(2048, 1024), []
def work():
    before = set(os.listdir("/proc/self/task"))  # which may still have the last thread, though it was joined
    norma_torch.functional.layer_norm(x, 1024)
    started.append(len(set(os.listdir("/proc/self/task")) - before))
for count in (1, 5):
    torch.set_num_threads(count)
    thread = threading.Thread(target=work)
    thread.start(), thread.join()
assert started == [0, 4], started
print(open("/proc/self/maps").read())
"""
    mapped = subprocess.run([sys.executable, "-c", program], check=True, text=True, stdout=subprocess.PIPE).stdout
    folder = pathlib.Path(norma_torch.__file__).resolve().parent
    assert {pathlib.Path(path).parent for path in re.findall(r"/\S*/lib(?:hwy|norma)\S*", mapped)} == {folder}
    assert "libdnnl" not in mapped


def test_both_passes_stay_on_the_current_stream(gpu):
    x, stream = torch.zeros(64, 4096, device=gpu), torch.cuda.Stream()
    values = torch.randn_like(x)
    expected = with_gradients(lambda x: N.layer_norm(x, 4096), [values])
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(100_000_000)
        got = with_gradients(lambda x: N.layer_norm(x, 4096), [x.copy_(values)])
    torch.cuda.synchronize()
    assert all(map(torch.equal, got, expected))


def test_a_step_replays_as_a_cuda_graph(gpu):
    (ours, theirs), x = models(gpu), torch.randn(3, 4, 5, 8, device=gpu)
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        trained(ours, ours, x)
    with torch.cuda.graph(graph, stream=stream):
        got = trained(ours, ours, x)
    trained(theirs, theirs, x)
    for _ in range(2):
        x.normal_()
        graph.replay()
        assert_near(got, trained(theirs, theirs, x), 1e-4)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_tensor_on_another_gpu_runs_there():
    x = torch.randn(5, 8)
    assert_near(*(with_gradients(lambda x: N.rms_norm(x, 8), [t]) for t in (x.to("cuda:1"), x)), 1e-5)
    assert torch.cuda.current_device() == 0


def test_the_manuals_examples_run():
    page = (pathlib.Path(__file__).parents[2] / "docs/guide/pytorch.md").read_text()
    names = {}
    with Kernels() as calls:
        for example in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
            exec(example, names)
    assert calls.forward > 0
