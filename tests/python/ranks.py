"""One rank of a job that trains a swapped model under DDP and FSDP: ranks.py DEVICE STORE RANK RANKS."""

import copy
import sys

import norma_torch
import torch
import torch.distributed as dist
from support import Kernels, assert_near
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

device, store, rank, ranks = sys.argv[1], sys.argv[2], int(sys.argv[3]), int(sys.argv[4])
dist.init_process_group("gloo" if device == "cpu" else "nccl", f"file://{store}", rank=rank, world_size=ranks)
mesh = init_device_mesh(device, (ranks,))
torch.manual_seed(1)
plain = nn.Sequential(nn.Linear(7, 6), nn.LayerNorm(6), nn.GroupNorm(2, 6), nn.SiLU(), nn.RMSNorm(6)).to(device)
batch = torch.randn(4 * ranks, 7, device=device)


def after_a_step(model, x):
    model(x).sin().mean().backward()
    torch.optim.SGD(model.parameters(), 0.5).step()
    return model(batch)


def swapped(model):
    assert len(norma_torch.swap(model)) == 4
    return model


def sharded(model):
    fully_shard(model[1], mesh=mesh)
    return fully_shard(model, mesh=mesh)


ways = [lambda m: nn.parallel.DistributedDataParallel(swapped(m)), lambda m: sharded(swapped(m))]
ways.append(lambda m: swapped(sharded(m)))
if device == "cuda":
    ways.append(lambda m: FullyShardedDataParallel(swapped(m), use_orig_params=True))
expected = after_a_step(copy.deepcopy(plain), batch)
for wrap in ways:
    model = wrap(copy.deepcopy(plain))
    with Kernels() as calls:
        got = after_a_step(model, batch.chunk(ranks)[rank])
    assert calls.backward == 3
    assert_near([got], [expected], 1e-5)

y = norma_torch.functional.layer_norm(distribute_tensor(batch, mesh, [Shard(0)]), 7)
assert_near([y.to_local()], [nn.functional.layer_norm(batch.chunk(ranks)[rank], [7])], 1e-5)
dist.destroy_process_group()
