"""Writes wgan_gp.safetensors: a LayerNorm critic, a batch, and PyTorch's WGAN-GP loss and gradients in f64."""

from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import nn

torch.manual_seed(0)
torch.set_default_dtype(torch.float64)
critic = nn.Sequential(
    nn.Linear(6, 12), nn.LayerNorm(12), nn.LeakyReLU(0.2), nn.Linear(12, 8), nn.LayerNorm(8), nn.GELU(), nn.Linear(8, 1)
)
for parameter in critic.parameters():
    parameter.data += 0.2 * torch.randn_like(parameter)
real, fake, share = torch.randn(5, 6), torch.randn(5, 6), torch.rand(5, 1)

mixed = (share * real + (1 - share) * fake).requires_grad_()
(slope,) = torch.autograd.grad(critic(mixed).sum(), mixed, create_graph=True)
loss = critic(fake).mean() - critic(real).mean() + 10 * ((slope.norm(dim=1) - 1) ** 2).mean()
loss.backward()

tensors = {"real": real, "fake": fake, "share": share, "loss": loss.detach()}
for name, parameter in critic.named_parameters():
    tensors[name] = parameter.detach()
    tensors[f"{name}.grad"] = parameter.grad
save_file(tensors, Path(__file__).with_name("wgan_gp.safetensors"))
