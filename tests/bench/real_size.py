"""Times a bf16 training step of PyTorch's twins of real_size.cpp and examples/llama.cpp, on a GPU.

With --follow it trains GPT-2 for 50 steps instead, and saves what `norma-bench step --follow` needs to repeat them.
"""

import argparse
import statistics
import time
from collections.abc import Callable

import torch
from torch import nn
from torch.nn import functional
from vision_models import CLASSES, BaseBlock, Dit, Vit, resnet50

Loss = Callable[[], torch.Tensor]


class Block(BaseBlock):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = x + self.attend(self.n1(x), causal=True)
        return x + self.down(functional.gelu(self.up(self.n2(x)), approximate="tanh"))


class Gpt2(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.places, self.norm = nn.Embedding(50304, 768), nn.Embedding(1024, 768), nn.LayerNorm(768)
        for table in (self.tokens, self.places):
            nn.init.normal_(table.weight, std=0.02)
        self.blocks = nn.Sequential(*(Block(affine=True) for _ in range(12)))

    def forward(self, text: torch.Tensor) -> torch.Tensor:
        """The loss of predicting each token from those before it."""
        x = self.norm(self.blocks(self.tokens(text[:, :-1]) + self.places.weight))
        return functional.cross_entropy(functional.linear(x, self.tokens.weight).flatten(0, 1), text[:, 1:].flatten())


class Residual(nn.Sequential):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + super().forward(x)


def with_autocast(loss: Loss) -> Loss:
    def mixed() -> torch.Tensor:
        with torch.autocast("cuda", torch.bfloat16, cache_enabled=False):
            return loss()

    return mixed


def gpt2() -> tuple[nn.Module, Loss]:
    model, text = Gpt2(), torch.randint(50257, (16, 1025))
    return model, with_autocast(lambda: model(text))


def unet() -> tuple[nn.Module, Loss]:
    def half() -> list[nn.Module]:
        return [nn.GroupNorm(32, 320), nn.SiLU(), nn.Conv2d(320, 320, 3, padding=1)]

    model = nn.Sequential(*(Residual(*half(), *half()) for _ in range(4))).to(memory_format=torch.channels_last)
    x, target = (torch.randn(32, 320, 64, 64).bfloat16().to(memory_format=torch.channels_last) for _ in range(2))
    return model, with_autocast(lambda: functional.mse_loss(model(x), target))


def wide_mlp() -> tuple[nn.Module, Loss]:
    layers = [layer for _ in range(6) for layer in (nn.Linear(4096, 4096), nn.LayerNorm(4096), nn.GELU())]
    model = nn.Sequential(*layers, nn.Linear(4096, 1000))
    x, labels = torch.randn(8192, 4096), torch.randint(1000, (8192,))
    return model, with_autocast(lambda: functional.cross_entropy(model(x), labels))


def classifier(model: nn.Module, layout: torch.memory_format) -> tuple[nn.Module, Loss]:
    model = model.to(memory_format=layout)
    x, labels = torch.randn(128, 3, 224, 224).to(memory_format=layout), torch.randint(CLASSES, (128,))
    return model, with_autocast(lambda: functional.cross_entropy(model(x), labels))


def dit() -> tuple[nn.Module, Loss]:
    model, (x, noise) = Dit(), torch.randn(2, 64, 4, 32, 32)
    times, labels = 1000 * torch.rand(64), torch.randint(CLASSES, (64,))
    return model, with_autocast(lambda: functional.mse_loss(model(x, times, labels), noise))


def llama(folder: str) -> tuple[nn.Module, Loss]:
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).cuda()
    ids = torch.randint(model.config.vocab_size, (8, 1024))
    return model, lambda: model(ids, labels=ids, use_cache=False).loss


def time_generation(model: nn.Module) -> None:
    for count in (8, 128):  # the first is a warm-up
        start = time.perf_counter()
        model.generate(torch.arange(16)[None], min_new_tokens=count, max_new_tokens=count).cpu()
    print(f"llama generate: {count / (time.perf_counter() - start):.1f} tokens a second", flush=True)


def trainer(model: nn.Module, loss_of: Loss) -> Loss:
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True, capturable=True)

    def step() -> torch.Tensor:
        optimizer.zero_grad()
        loss = loss_of()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        return loss.detach()

    return step


def lap_milliseconds(call: Callable[[], object]) -> float:
    """The median of eight laps of two calls."""
    laps = []
    for _ in range(8):
        torch.cuda.synchronize()
        start = time.perf_counter()
        call(), call()
        torch.cuda.synchronize()
        laps.append((time.perf_counter() - start) * 500)
    return statistics.median_low(laps)


def time_step(label: str, step: Loss) -> None:
    step()
    torch.cuda.reset_peak_memory_stats()
    direct, peak = lap_milliseconds(step), torch.cuda.max_memory_allocated() / 1e9
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
        step()
    replayed = lap_milliseconds(graph.replay)
    print(f"{label}: {direct:.2f} ms, as a CUDA graph {replayed:.2f} ms, peak memory {peak:.2f} GB", flush=True)


def save_losses(tokens: str, path: str) -> None:
    from safetensors.torch import load_file, save_file

    ids = load_file(tokens, device="cuda")["ids"].long()
    batches = ids[torch.randint(len(ids) - 1025, (50, 16, 1)) + torch.arange(1025)]
    model, remaining = Gpt2(), iter(batches)
    saved = {name: value.clone() for name, value in model.state_dict().items()}
    step = trainer(model, with_autocast(lambda: model(next(remaining))))
    save_file(saved | {"batches": batches, "losses": torch.stack([step() for _ in batches])}, path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="gpt2", help="as for norma-bench step, or the folder of a Llama")
    parser.add_argument("--follow", nargs=2, metavar=("TOKENS", "FILE"))
    arguments = parser.parse_args()
    torch.set_default_device("cuda")
    torch.backends.cudnn.benchmark = True
    torch.cuda.set_stream(torch.cuda.Stream())
    if arguments.follow:
        save_losses(*arguments.follow)
        return
    makers: dict[str, Callable[[], tuple[nn.Module, Loss]]]
    makers = {"gpt2": gpt2, "unet": unet, "wide-mlp": wide_mlp, "dit": dit}
    makers["vit"] = lambda: classifier(Vit(), torch.contiguous_format)
    makers["resnet50"] = lambda: classifier(resnet50(), torch.channels_last)
    model, loss = makers[arguments.model]() if arguments.model in makers else llama(arguments.model)
    torch.set_default_device(None)
    if arguments.model not in makers:
        with torch.device("cuda"):
            time_generation(model)
    for peer, loss_of in (("compile", torch.compile(loss)), ("eager", loss)):
        time_step(f"{arguments.model} {peer}", trainer(model.train(), loss_of))


if __name__ == "__main__":
    main()
