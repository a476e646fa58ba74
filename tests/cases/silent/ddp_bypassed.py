"""Trains on two ranks; the loop calls the module inside the DDP wrapper, so gradients are never averaged and the
replicas drift."""

import hashlib
import os
import sys
import tempfile

import torch
import torch.distributed as dist
from torch import nn

FIXED = "--fixed" in sys.argv


def train(rank, folder):
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
    torch.manual_seed(9)
    rule = torch.randn(12, 3)
    model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(12, 24), nn.ReLU(), nn.Linear(24, 3)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.8)
    data = torch.Generator().manual_seed(100 + rank)
    for _ in range(40):
        x = torch.randn(16, 12, generator=data)
        logits = model(x) if FIXED else model.module(x)  # culprit
        loss = nn.functional.cross_entropy(logits, (x @ rule).argmax(dim=1))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    torch.save(nn.utils.parameters_to_vector(model.parameters()).detach(), f"{folder}/rank{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(train, args=(folder,), nprocs=2)
        replicas = torch.stack([torch.load(f"{folder}/rank{rank}.pt") for rank in range(2)])
    print(f"largest gap between replicas {(replicas[0] - replicas[1]).abs().max().item():.3g}")
    print("RESULT", hashlib.sha256(replicas.numpy().tobytes()).hexdigest())
