"""An accelerated model under the tools that people train with, at the default thresholds."""

import copy
import os
import sys
from pathlib import Path

import peft
import pytest
import torch
import transformers
from torch import distributed, multiprocessing, nn
from torch.utils.data import DataLoader
from torch_support import distance, flat, gradients, language_loss, llama, ran, tokens

import lowprec
import lowprec.torch
from lowprec.torch import accelerate

KERNELS = {"attention", "rms_norm", "linear_cross_entropy"}
if lowprec.instruction_set() != "portable":
    KERNELS.add("linear")


def test_the_trainer_of_transformers(tmp_path):
    samples = [{"input_ids": each, "labels": each} for each in tokens(shape=(8, 64))]

    def train(model, optimizer, **options):
        arguments = transformers.TrainingArguments(
            tmp_path / type(optimizer).__module__,
            per_device_train_batch_size=4,
            gradient_accumulation_steps=2,
            max_steps=8,
            save_steps=4,
            use_cpu=True,
            disable_tqdm=True,
        )
        sets = {"train_dataset": samples, "eval_dataset": samples}
        trainer = transformers.Trainer(model, arguments, **sets, optimizers=(optimizer, None))
        trainer.train(**options)
        return trainer.evaluate()["eval_loss"]

    plain, fast, resumed = llama(), accelerate(llama()), accelerate(llama())
    start = float(language_loss(plain).detach())
    expected = train(plain, torch.optim.AdamW(plain.parameters(), lr=1e-3))
    found = train(fast, lowprec.torch.AdamW(fast.parameters(), lr=1e-3))
    assert expected < start - 1 and found == pytest.approx(expected, abs=0.03)
    assert ran(fast) >= KERNELS

    (middle,) = tmp_path.glob("lowprec*/checkpoint-4")
    optimizer = lowprec.torch.AdamW(resumed.parameters(), lr=1e-3)
    assert train(resumed, optimizer, resume_from_checkpoint=middle) == found


@pytest.mark.parametrize("accelerates_first", [False, True])
def test_lora_of_peft(accelerates_first):
    def adapt(model):
        config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
        return peft.get_peft_model(model, config)

    plain = adapt(llama())
    fast = adapt(accelerate(llama())) if accelerates_first else accelerate(adapt(llama()))
    found, expected = gradients(fast, language_loss), gradients(plain, language_loss)
    assert found.keys() == expected.keys() and all("lora" in name for name in found)
    assert distance(found.values(), expected.values()) < 0.1 and ran(fast) >= KERNELS
    merged = copy.deepcopy(fast).merge_and_unload()
    assert distance(language_loss(merged), language_loss(plain)) < 1e-3


def train_as(rank, folder):
    store = distributed.FileStore(str(folder / "store"), 2)
    distributed.init_process_group("gloo", store=store, rank=rank, world_size=2)
    torch.set_num_threads(1)
    model = accelerate(llama())
    # The search for unused parameters walks the graph from the deferred logits.
    parallel = nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
    first = flat(gradients(parallel, lambda each: language_loss(each, rank)).values())
    optimizer = lowprec.torch.AdamW(model.parameters())
    for step in range(2):
        gradients(parallel, lambda each, seed=2 * step + rank: language_loss(each, seed))
        optimizer.step()
    torch.save((first, flat(model.parameters()), list(ran(model))), folder / f"{rank}.pt")
    distributed.destroy_process_group()


def test_distributed_data_parallel(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    multiprocessing.spawn(train_as, (tmp_path,), nprocs=2)
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    both = gradients(llama(), lambda model: (language_loss(model, 0) + language_loss(model, 1)) / 2)
    assert distance(first[0], both.values()) < 0.1
    assert torch.equal(first[1], second[1]) and set(first[2]) >= KERNELS


def test_the_workers_of_a_data_loader_can_run_it():
    model = accelerate(llama())

    def collate(_):
        with torch.no_grad():
            return language_loss(model)

    expected = collate(None)
    options = {"num_workers": 2, "multiprocessing_context": "fork", "timeout": 60}
    losses = torch.stack(list(DataLoader(range(2), collate_fn=collate, **options)))
    assert distance(losses, expected.repeat(2)) < 1e-4 and "attention" in ran(model)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads each thread's time from /proc")
@pytest.mark.parametrize("threads", [1, 2, 3])
def test_it_runs_on_as_many_threads_as_pytorch(threads):
    def nanoseconds():
        tasks = Path("/proc/self/task")
        return {n: int((tasks / n / "schedstat").read_text().split()[0]) for n in os.listdir(tasks)}

    module, x = accelerate(nn.Dropout()), torch.ones(1 << 22)
    earlier = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        before = nanoseconds()
        for _ in range(40):
            module(x)
        spent = [each - before.get(thread, 0) for thread, each in nanoseconds().items()]
    finally:
        torch.set_num_threads(earlier)
    assert sum(each > max(spent) / 5 for each in spent) == threads and ran(module) == {"dropout"}
