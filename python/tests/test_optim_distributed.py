"""The optimizers under DistributedDataParallel."""

import sys

import torch
from torch import distributed, multiprocessing, nn

from lowprec.torch import optim


def train_as(rank, folder):
    store = distributed.FileStore(str(folder / "store"), 2)
    distributed.init_process_group("gloo", store=store, rank=rank, world_size=2)
    torch.manual_seed(rank)
    torch.set_num_threads(1 + rank)
    model = nn.parallel.DistributedDataParallel(nn.Linear(256, 256, dtype=torch.bfloat16))
    start = model.module.weight.detach().clone()
    optimizer = optim.AdamW(model.parameters(), update="stochastic_update", state="block8")
    for _ in range(4):
        optimizer.zero_grad()
        model(torch.randn(8, 256, dtype=torch.bfloat16)).square().mean().backward()
        optimizer.step()
    torch.save((start, model.module.weight), folder / f"{rank}.pt")
    distributed.destroy_process_group()


def test_ranks_round_alike(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    multiprocessing.spawn(train_as, (tmp_path,), nprocs=2)
    (start, first), (_, second) = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    assert torch.equal(first, second) and not torch.equal(first, start)
