"""toy_ddp in PyTorch, to time from launch to exit: two processes take one step."""

import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

WORLD = 2


def train(rank: int, rendezvous: str) -> None:
    dist.init_process_group("gloo", init_method=rendezvous, rank=rank, world_size=WORLD)
    sys.stdout.write(f"Training ToyModel on rank {rank} of {WORLD}\n")
    layers = nn.Sequential(nn.Linear(10, 10), nn.ReLU(), nn.Linear(10, 5))
    model = nn.parallel.DistributedDataParallel(layers)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
    nn.functional.mse_loss(model(torch.randn(20, 10)), torch.randn(20, 5)).backward()
    optimizer.step()
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(train, (Path(folder, "store").as_uri(),), nprocs=WORLD)
