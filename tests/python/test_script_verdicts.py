"""What a PyTorch script is told of its speed and its failure. test_hosts.py has the slow link."""

import threading
from types import SimpleNamespace
from typing import Any

import pytest
import torch
from torch.utils.data import DataLoader

from conftest import Job, Launcher
from paceline.torch import _progress, host_input

pytestmark = pytest.mark.slow

# Worker 1 rests for most of each step, however long a loaded machine makes the other parts.
SCRIPT = """
    import sys, time
    import torch
    import paceline.torch

    model = torch.nn.Linear(4, 1).to(sys.argv[3])
    optimizer = paceline.torch.DistributedOptimizer(
        torch.optim.SGD(model.parameters(), 0.1), model, update=sys.argv[2])
    woke = time.monotonic()

    def rest(where):
        global woke
        if optimizer.store.rank == 1 and where == sys.argv[1]:
            time.sleep(0.1 + 5 * (time.monotonic() - woke))
            woke = time.monotonic()

    def collate(samples):
        rest("loader")
        return torch.stack(samples)

    data = torch.randn(2 * 8 * 14, 4)
    sampler = torch.utils.data.DistributedSampler(data, 2, optimizer.store.rank)
    for batch in torch.utils.data.DataLoader(data, 8, sampler=sampler, collate_fn=collate):
        optimizer.zero_grad()
        loss = model(batch.to(sys.argv[3])).square().mean()
        rest("model")
        loss.backward()
        optimizer.step()
"""


def first_finding(job: Job) -> Any:
    verdict = job.summary["verdict"]
    assert "--" not in verdict["text"], "a script has none of paceline-worker's flags"
    assert "Devices are idle" in (job.run / "report.html").read_text()
    assert 1 in verdict["findings"][0]["workers"], job.output
    return verdict["findings"][0]


def test_a_slow_loader_is_named(launch: Launcher, device: str) -> None:
    job = launch(SCRIPT, "loader", "workers", device)
    assert (job.summary["steps"], job.summary["samples"]) == (14, 2 * 8 * 14)
    assert job.summary["bottleneck"] == "decode", job.output
    assert "num_workers" in first_finding(job)["advice"]


def test_an_exception_ends_the_job_with_its_traceback_and_a_verdict(
    launch: Launcher, device: str
) -> None:
    # Worker 0 then waits for weights, and both have forked loaders.
    ending = """
    for batch in torch.utils.data.DataLoader(data, 8, num_workers=1):
        batch = batch.to(sys.argv[3])
        model(batch[:, optimizer.store.rank :]).sum().backward()
        optimizer.step()
    """
    job = launch(SCRIPT + ending, "model", "servers", device, check=False)
    assert job.status != 0
    error = job.summary["error"]
    assert error.startswith("worker 1 "), job.output
    assert "model(batch[:, optimizer.store.rank :])" in error
    assert "RuntimeError: mat1 and mat2 shapes cannot be multiplied (8x3 and 4x1)" in error
    assert job.output.count("Traceback") == 1, job.output

    assert job.summary["bottleneck"] == "straggler", job.output
    assert 'store of type `"dist_async"`' in first_finding(job)["advice"]


class Books:
    """Stands in for a store."""

    def __init__(self) -> None:
        self.waits_since: list[float] = []
        self.close: Any = None

    def add_wait(self, cause: str, since: float) -> None:
        self.waits_since.append(since)

    def before_close(self, callback: Any) -> None:
        self.close = callback


def test_short_steps_are_reported_in_bursts_that_end_where_the_logs_lines_do(monkeypatch) -> None:
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(_progress, "time", clock)
    books: Any = Books()
    reported: dict[int, float] = {}
    books.report_step = lambda step, **_: reported.setdefault(step, clock.now)
    progress = _progress.Progress(books)
    for _ in range(200):
        clock.now += 1 / 1024
        progress.end_step(None)
    progress.close()
    books.close()
    assert list(reported) == list(range(200)) and len(set(reported.values())) < 70
    assert all(reported[step] == (step + 2) / 1024 for step in range(0, 200, 20))


def test_a_batch_that_is_loaded_ahead_counts_for_the_step_that_uses_it() -> None:
    books: Any = Books()
    reported: list[int] = []
    books.report_step = lambda _, samples, **__: reported.append(samples)
    progress = _progress.Progress(books)
    batches = iter(DataLoader(torch.zeros(11, 2), 4))
    following = next(batches)
    while (batch := following) is not None:
        following = next(batches, None)
        progress.note_forward(torch.nn.Identity(), (batch,))
        progress.end_step(None)
    progress.close()
    books.close()
    assert reported == [4, 4, 3]


def test_only_the_training_threads_batches_count_and_only_until_the_end() -> None:
    books: Any = Books()
    loader = DataLoader([{"name": "x", "image": torch.zeros(2)}] * 5, 3)
    batches = iter(loader)
    watch = host_input.watch_input(books)
    assert len(next(batches)["name"]) == watch.take_samples() == 3
    other = threading.Thread(target=lambda: list(loader))
    other.start()
    other.join()
    books.close()
    assert len(list(loader)) == 2
    assert (watch.take_samples(), len(books.waits_since)) == (0, 1)


@pytest.mark.parametrize("ran_dry", [False, True])
def test_a_gpu_that_still_has_work_is_not_waiting(
    monkeypatch: pytest.MonkeyPatch, ran_dry: bool
) -> None:
    class Event:
        """A stand-in for CUDA's."""

        def query(self) -> bool:
            return ran_dry

        def synchronize(self) -> None:
            pass

        def elapsed_time(self, later: "Event") -> float:
            return 20.0

    monkeypatch.setattr(host_input, "record_timing_event", lambda device: Event())
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(host_input, "time", clock)
    books: Any = Books()
    host_input.InputWatch(books).load(lambda: setattr(clock, "now", 0.05))
    assert books.waits_since == pytest.approx([0.05 - 0.02] * ran_dry)
