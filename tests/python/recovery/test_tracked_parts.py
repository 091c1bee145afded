"""The loader's arguments, the division of an epoch, the pace of schedules, and saved state."""

import random
from collections import Counter, deque
from dataclasses import replace

import numpy as np
import pytest
import safetensors.torch
import torch
from torch.utils import data

from paceline.kvstore import Debt, UsageError
from paceline.torch import DataLoader
from paceline.torch._data.order import Order, Source
from paceline.torch._data.shares import Shares, even_terms
from paceline.torch._recovery.archive import Archive, unpack
from paceline.torch._recovery.schedules import SchedulePace


class Stream(data.IterableDataset):
    def __iter__(self):
        return iter([1])


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"batch_size": 4},
        {"batch_size": 4, "drop_last": True},
        {"batch_size": 11, "drop_last": True},
        {"batch_size": 3, "sampler": [9, 1, 1, 4], "collate_fn": sum},
        {"batch_sampler": [[1], [5, 2, 3], [0, 9]]},
        {"batch_size": 4, "num_workers": 1, "persistent_workers": True, "prefetch_factor": 1},
    ],
    ids=str,
)
def test_alone_it_gives_the_batches_of_pytorchs_loader(options: dict) -> None:
    ours, theirs = DataLoader(range(10), **options), data.DataLoader(range(10), **options)
    assert len(ours) == len(theirs)
    for _ in range(2):
        torch.testing.assert_close(list(ours), list(theirs))


def test_shuffling_follows_the_seed_and_draws_nothing_from_the_scripts_generator() -> None:
    def orders(seed: int, **options) -> list[list[int]]:
        torch.manual_seed(seed)
        loader, before = DataLoader(range(20), 20, **options), torch.get_rng_state()
        found = [next(iter(loader)).tolist() for _ in range(2)]
        assert torch.equal(before, torch.get_rng_state()) and found[0] != found[1]
        return found

    weighted = data.WeightedRandomSampler([1.0] * 20, 20)
    for options in ({"shuffle": True}, {"sampler": weighted}):
        assert orders(0, **options) == orders(0, **options) != orders(1, **options)
    given = {"shuffle": True, "generator": torch.Generator().manual_seed(5)}
    assert orders(0, **given) == orders(1, **given)


def test_the_loaders_processes_see_the_data_set_and_augment_each_batch_differently() -> None:
    class Noisy(list):
        def __getitem__(self, index):
            return self.mark, torch.rand(()), random.random(), np.random.rand()

    def start(number: int) -> None:
        data.get_worker_info().dataset.mark = number

    loader = DataLoader(Noisy(range(4)), num_workers=2, worker_init_fn=start)
    marks, *noises = (torch.cat(each).tolist() for each in zip(*loader, *loader, strict=True))
    assert marks == [0, 1] * 4 and all(len(set(each)) == 8 for each in noises)


@pytest.mark.parametrize(
    ("dataset", "options", "cause"),
    [
        (Stream(), {}, "cannot divide an IterableDataset"),
        ([1], {"batch_size": None}, "ready-made batches"),
        ([1], {"in_order": False}, "in_order=False"),
        ([1], {"sampler": data.DistributedSampler([1], 2, 0)}, "DistributedSampler"),
        ([1], {"sampler": iter([0])}, "list_iterator has no len"),
    ],
)
def test_what_cannot_be_divided_is_refused(dataset, options: dict, cause: str) -> None:
    with pytest.raises(UsageError, match=cause):
        DataLoader(dataset, **options)


@pytest.mark.parametrize("seed", range(100))
def test_each_sample_counts_once_in_an_epoch_whoever_is_lost_or_joins(seed: int) -> None:
    choices = random.Random(seed)
    count, planned = choices.randint(1, 80), choices.randint(1, 5)
    source = Source(range(count), None, False, True, choices.randint(1, 4), False)
    if seed % 4 == 0:
        batches = [each.tolist() for each in torch.arange(count).split(3)]
        source = Source(range(count), batches, True, False, 1, False)
    order, counted = Order(source, seed, 0), Counter()
    position, members = (0, 0, ()), planned
    while True:
        workers = [Shares(order, position, planned, pads=False) for _ in range(members)]
        for place, worker in enumerate(workers):
            worker.regroup(even_terms(position[0], members, place))
        shares = [next(iter(worker), None) for worker in workers]
        if shares[0] is None:
            break
        assert all(share.indices for share in shares)
        assert sum(share.weight for share in shares) == pytest.approx(members)
        lost = choices.randrange(members) if members > 1 and choices.random() < 0.3 else None
        for place, share in enumerate(shares):
            counted.update(share.indices if share.samples and place != lost else [])
        debts = () if lost is None else (Debt(lost, lost, position[0]),)
        workers[0].regroup(replace(even_terms(position[0] + 1, members, 0), lost=debts))
        position, members = workers[0].assigner.position, choices.randint(1, 6)
    assert counted == Counter(range(count))


@pytest.mark.parametrize("seed", range(30))
def test_a_schedule_ends_with_the_epochs_however_many_batches_a_worker_takes(seed: int) -> None:
    choices = random.Random(seed)
    is_async, length = seed % 2 == 0, choices.randint(6, 20)
    optimizer = torch.optim.SGD([torch.zeros(1)], 1)
    optimizer.step()
    optimizer._opt_called = True
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1, total_steps=3 * length)
    pace = SchedulePace({"scheduler": scheduler}, is_async)
    for epoch in range(3):
        indices = range(length + choices.randint(0, 3))
        for index in (
            sorted(choices.choices(indices, k=choices.randint(2, 40))) if is_async else indices
        ):
            pace.before_batch(index, length)
            scheduler.step()
            assert scheduler.last_epoch <= epoch * length + index + 1
            assert "step" not in scheduler.state_dict()
        pace.end_pass(complete=True)
        pace.made.clear()
        assert scheduler.last_epoch == (epoch + 1) * length
        assert type(scheduler) is torch.optim.lr_scheduler.OneCycleLR


def test_an_archive_gives_back_what_it_was_given() -> None:
    tensors = [
        torch.rand(2, 3, 4, 5).to(memory_format=torch.channels_last),
        torch.rand(9)[::3].bfloat16(),
        torch.rand(1).expand(3),
        torch.rand(2, dtype=torch.complex128).conj(),
        torch.tensor(True),
        torch.empty(0, 3),
        torch.eye(3).to_sparse(),
    ]
    plain = {
        0: (1, [2.5, float("inf"), None, 2**100], "é\ud800"),
        (1, 2): {3, 4},
        "milestones": Counter([3, 3]),
        "window": deque([1], 5),
        "more": [b"\0\1", torch.float16, torch.device("cpu"), np.float32(0.1), np.float64(3)],
    }
    array = np.arange(6, dtype=">u2").reshape(2, 3).T
    state = {"tensors": tensors, "tensors.0": torch.ones(1), "plain": plain, "array": array}
    found = unpack(Archive(state).whole())
    assert repr(found["plain"]) == repr(plain) and repr(found["array"]) == repr(array)
    torch.testing.assert_close(found["tensors"], tensors, rtol=0, atol=0)
    repeats = torch.sparse_coo_tensor([[1, 0, 1]], [1.0, 2, 3], check_invariants=True)
    assert repr(unpack(Archive({"rows": repeats}).whole())["rows"]) == repr(repeats)
    assert found["tensors"][0].stride() == tensors[0].stride() and found["tensors.0"] == 1


def test_the_archive_of_a_state_dict_is_an_ordinary_safetensors_file() -> None:
    state = torch.nn.Sequential(torch.nn.Linear(3, 1).half(), torch.nn.BatchNorm1d(3)).state_dict()
    loaded = safetensors.torch.load(Archive(state).whole().tobytes())
    torch.testing.assert_close(loaded, dict(state), rtol=0, atol=0)
