"""Times one PyTorch training step with AdamW of the example MLP, or of the CNN or the transformer.

`norma-bench step` times Norma's in the same way.
"""

import argparse
import gc
import statistics
import sys
import time
from collections.abc import Callable

import torch
import torch_models

Step = Callable[[], None]
REPEATS = {"mlp": 10, "cnn": 1, "gpt": 1}


def step_us(device: str, step: Step, count: int) -> float:
    """The median of five laps of `count` steps."""

    def now() -> float:
        if device == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()

    for _ in range(min(count, 20)):
        step()
    laps = []
    for _ in range(5):
        start = now()
        for _ in range(count):
            step()
        laps.append((now() - start) / count * 1e6)
    return statistics.median(laps)


def model_and_batch(name: str) -> tuple[torch.nn.Module, torch.Tensor, torch.Tensor]:
    if name == "mlp":
        return torch_models.mlp(), torch.randn(256, 784), torch.randint(10, (256,))
    if name == "cnn":
        return torch_models.cnn(dropout=0.3), torch.randn(128, 1, 28, 28), torch.randint(10, (128,))
    return torch_models.Gpt(), torch.randint(256, (32, 128)), torch.randint(256, (32, 128))


def trainer(name: str, device: str, compiled: bool = False, bf16: bool = False) -> Step:
    model, x, y = (part.to(device) for part in model_and_batch(name))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, fused=True, capturable=device == "cuda")

    def loss() -> torch.Tensor:
        with torch.autocast(device, torch.bfloat16, enabled=bf16, cache_enabled=False):
            return torch_models.loss_of(model, x, y)

    loss_fn = torch.compile(loss) if compiled else loss

    def step() -> None:
        optimizer.zero_grad()
        loss_fn().backward()
        optimizer.step()

    return step


def report_peak(precision: str, step: Step, before: int) -> None:
    """Of the tensors alone: cuBLAS's workspaces are in `before`."""
    torch.cuda.reset_peak_memory_stats()
    step()
    print(
        f"{precision} eager: peak memory {(torch.cuda.max_memory_allocated() - before) / 1e6:.1f} MB", file=sys.stderr
    )


def time_on_gpu(name: str, precision: str, compiled: bool) -> None:
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = precision == "tf32"
    torch.compiler.reset()
    gc.collect()  # else the last trainer may be freed while this one's memory is measured
    before = torch.cuda.memory_allocated()
    step = trainer(name, "cuda", compiled, precision == "bf16")
    plain = step_us("cuda", step, 20 * REPEATS[name])
    if not compiled:
        report_peak(precision, step, before)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
        step()
    replayed = step_us("cuda", graph.replay, 50 * REPEATS[name])
    mode = "compile" if compiled else "eager"
    print(f"{precision} {mode}: {plain:.0f} us, as a CUDA graph {replayed:.0f} us", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", choices=["cpu", "cuda"])
    parser.add_argument("--model", default="mlp", choices=["mlp", "cnn", "gpt"])
    arguments = parser.parse_args()
    name = arguments.model
    if arguments.device == "cpu":
        print(f"cpu eager f32 {step_us('cpu', trainer(name, 'cpu'), 5 * REPEATS[name]):.0f} us")
        return
    torch.cuda.set_stream(torch.cuda.Stream())
    trainer(name, "cuda")()  # makes cuBLAS's workspaces
    for precision in ("f32", "tf32", "bf16"):
        for compiled in (False, True):
            time_on_gpu(name, precision, compiled)


if __name__ == "__main__":
    main()
