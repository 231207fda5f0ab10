"""PyTorch twins of examples/apps/models, with the same parameter names."""

import math

import torch
from torch import nn
from torch.nn import functional


def group_count(channels: int) -> int:
    return max(groups for groups in range(1, min(max(channels // 8, 1), 8) + 1) if channels % groups == 0)


def mlp(inputs: int = 784, classes: int = 10, first: int = 512, second: int = 512) -> nn.Module:
    layers: list[nn.Module] = []
    for width in (first, second):
        layers += [nn.Linear(inputs, width), nn.LayerNorm(width), nn.GELU()]
        inputs = width
    return nn.Sequential(*layers, nn.Linear(inputs, classes))


class GroupNormSilu(nn.GroupNorm):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return functional.silu(super().forward(x))


def cnn(
    side: int = 28, classes: int = 10, first: int = 32, second: int = 64, hidden: int = 128, dropout: float = 0
) -> nn.Module:
    layers: list[nn.Module] = []
    for inputs, channels in ((1, first), (first, second)):
        conv = nn.utils.parametrizations.weight_norm(nn.Conv2d(inputs, channels, 3, padding=1))
        layers += [conv, GroupNormSilu(group_count(channels), channels), nn.MaxPool2d(2)]
    layers += [nn.Flatten(), nn.Dropout(dropout), nn.Linear(second * (side // 4) ** 2, hidden)]
    return nn.Sequential(*layers, GroupNormSilu(1, hidden), nn.Linear(hidden, classes))


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.attention_norm, self.feed_norm = nn.RMSNorm(width, 1e-6), nn.RMSNorm(width, 1e-6)
        self.query, self.key, self.value, self.out = (nn.Linear(width, width, bias=False) for _ in range(4))
        self.up, self.down = nn.Linear(width, 4 * width, bias=False), nn.Linear(4 * width, width, bias=False)
        self.log_gain = nn.Parameter(torch.full((heads, 1, 1), math.log(10)))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        def unit(t: torch.Tensor) -> torch.Tensor:
            return t * torch.rsqrt(t.square().sum(-1, keepdim=True) + 1e-6)

        normal = self.attention_norm(x)
        heads = (len(self.log_gain), -1)
        q, k, v = (layer(normal).unflatten(2, heads).transpose(1, 2) for layer in (self.query, self.key, self.value))
        mixed = functional.scaled_dot_product_attention(
            unit(q) * self.log_gain.exp(), unit(k), v, is_causal=True, scale=1
        )
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.down(functional.gelu(self.up(self.feed_norm(x))))


class Gpt(nn.Module):
    def __init__(self, context: int = 128, width: int = 128, layers: int = 4, heads: int = 4) -> None:
        super().__init__()
        self.symbols, self.positions = nn.Embedding(256, width), nn.Embedding(context, width)
        for table in (self.symbols, self.positions):
            nn.init.normal_(table.weight, std=0.1)
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(layers)))
        self.norm, self.head = nn.RMSNorm(width, 1e-6), nn.Linear(width, 256, bias=False)

    def forward(self, text: torch.Tensor) -> torch.Tensor:
        return self.head(self.norm(self.blocks(self.symbols(text) + self.positions.weight[: text.shape[1]])))


def loss_of(model: nn.Module, x: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    return functional.cross_entropy(model(x).flatten(0, -2), labels.flatten())
