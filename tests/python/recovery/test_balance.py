"""Loaders whose shares follow the workers' speeds."""

import itertools
import json
import sys
from collections import Counter, defaultdict
from pathlib import Path

import pytest
import torch
from torch.utils.data import TensorDataset

from paceline import UsageError, kvstore
from paceline.torch import DataLoader, DistributedOptimizer
from paceline.torch._data import room
from paceline.torch._data.room import Memory, Room

HERE = Path(__file__).parent
PYTHON = sys.executable, HERE / "quick_start.py"
GPU = torch.device("cuda", 0)


def grow(monkeypatch, needs, capacity: int, stated: int | None = None) -> list[int]:
    """The batches of a worker that always takes all that it may. `needs` gives a batch's bytes."""
    batches = [32]
    monkeypatch.setattr(
        room,
        "measure",
        lambda *_: Memory(*[needs(max(batches))] * 2, capacity - needs(max(batches))),
    )
    limit = Room(stated, 1, 1)
    assert limit.most(32, [GPU]) == min(32, stated or 32)
    for _ in range(12):
        limit.add_batch(torch.zeros(batches[-1], 3), batches[-1])
        limit.end_step()
        batches.append(limit.most(32, [GPU]))
    return batches


@pytest.mark.parametrize("power", [1, 2])
@pytest.mark.parametrize("fixed", [0, 3000])
@pytest.mark.parametrize("fits", [32, 35, 50, 400])
def test_a_batch_grows_towards_the_memory_and_never_beyond(monkeypatch, power, fixed, fits) -> None:
    def needs(batch: int) -> int:
        return fixed + 100 * batch**power

    batches = grow(monkeypatch, needs, needs(fits))
    assert 0.85 * fits <= max(batches) <= fits
    assert all(size <= 2 * before for before, size in itertools.pairwise(batches))
    assert max(grow(monkeypatch, needs, needs(fits), stated=33)) <= 33


@pytest.mark.parametrize(
    "batches",
    [
        [{"ids": torch.zeros(4, 10)}, {"ids": torch.zeros(4, 12)}],
        [["a", "b", "c", "d"], ["a", "b", "c", "a long text"]],
        [object()],
    ],
)
def test_samples_of_unknown_sizes_grow_only_to_a_stated_limit(monkeypatch, batches) -> None:
    monkeypatch.setattr(room, "measure", lambda *_: Memory(1, 1, 1000))
    for stated, most in ((None, 4), (6, 6)):
        limit = Room(stated, 1, 1)
        for batch in batches:
            limit.add_batch(batch, 4)
        limit.end_step()
        assert (limit.most(4, [GPU]), limit.awaits_limit) == (most, stated is None)


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"batch_size": 4, "max_batch_size": 8}, "needs balance=True"),
        ({"batch_size": 4, "balance": True, "max_batch_size": 0}, "positive number"),
        ({"balance": True}, "batch_size above 1"),
        ({"balance": True, "batch_sampler": [[0, 1]]}, "no batch_sampler"),
    ],
)
def test_arguments_that_cannot_balance_are_refused(options, text) -> None:
    with pytest.raises(UsageError, match=text):
        DataLoader(TensorDataset(torch.zeros(8)), **options)


@pytest.mark.parametrize("is_tracked", [False, True])
def test_balancing_is_refused_with_local_steps(is_tracked: bool) -> None:
    with kvstore.create("local") as store:
        model = torch.nn.Linear(2, 1)
        own = torch.optim.SGD(model.parameters(), 0.1)
        optimizer = DistributedOptimizer(own, model, store=store, local_steps=4)
        loader = DataLoader(torch.ones(8, 2), 4, balance=True)
        if is_tracked:
            optimizer.track(loader=loader)
        with pytest.raises(UsageError, match="balance=True cannot be used with local steps"):
            for _ in loader.epochs(1) if is_tracked else range(1):
                for batch in loader:
                    model(batch).mean().backward()
                    optimizer.step()


def run(launch, *arguments, **options):
    """The job, and by scenario what each worker has noted."""
    for pace in (0.004, 0.016, 0.064):  # on a loaded machine, noise can hide the shorter ones
        folder = launch.folder / f"notes{len(launch.jobs)}"
        folder.mkdir()
        job = launch(HERE / "balanced_training.py", folder, pace, *arguments, **options)
        notes = defaultdict(list)
        for file in sorted(folder.iterdir()):
            for note in map(json.loads, file.read_text().splitlines()):
                notes[note["scenario"]].append(note)
        sizes = [{len(each["indices"]) for each in steps} for steps in notes.values()]
        if all(max(seen) > 9 and min(seen) < 6 and len(seen) > 4 for seen in sizes):
            return job, notes
    raise AssertionError(f"the shares have not moved:\n{job.output}")


def uses(notes: list[dict], epoch: int) -> Counter:
    return Counter(index for each in notes if each["epoch"] == epoch for index in each["indices"])


@pytest.mark.slow
def test_shares_that_differ_and_change_give_the_weights_of_whole_batches(launch) -> None:
    job, notes = run(launch, "compare", workers=3, python=PYTHON)
    assert set(notes) == {"untracked", "servers", "accumulated"}
    assert job.output.count("matches whole batches") == 9
    for scenario in notes.values():
        assert all(uses(scenario, epoch) == Counter(range(611)) for epoch in range(2))
    assert max(len(each["indices"]) for each in notes["servers"] if each["rank"] == 1) <= 9
    noise = {(each["epoch"], *pair) for each in notes["untracked"] for pair in each["noise"]}
    assert noise == {(each["epoch"], *pair) for each in notes["servers"] for pair in each["noise"]}
    assert len({value for _, _, value in noise}) > 1200
    assert job.summary["shares"]["changes"] >= 6 and "Shares from step" in job.output


@pytest.mark.slow
def test_a_balanced_job_that_loses_and_gains_a_worker_uses_each_sample_once(launch) -> None:
    flags = "-s", 1, "--min-workers", 2
    job, notes = run(launch, "elastic", workers=3, flags=flags, python=PYTHON)
    assert "Going on with 2 workers" in job.output
    assert any(each["joiner"] for each in notes["elastic"])
    (lost,) = (each for each in notes["elastic"] if each["dies"])
    for epoch in range(2):
        counts = uses(notes["elastic"], epoch)
        assert set(counts) == set(range(1211))
        # It may have died before it had reported the step before.
        before = [e for e in notes["elastic"] if e["process"] == lost["process"]][-2:]
        assert {i for i, count in counts.items() if count > 1} <= set(uses(before, epoch))


@pytest.mark.slow
def test_a_script_that_cannot_weight_its_gradients_is_refused(launch) -> None:
    script = """
        import torch
        from paceline.torch import DataLoader

        torch.distributed.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for batch in DataLoader(torch.ones(64, 2), 4, balance=True):
            model(batch).mean().backward()
            optimizer.step()
    """
    job = launch(script, check=False, python=PYTHON)
    assert job.status != 0 and "balance=True needs a DistributedOptimizer" in job.output
