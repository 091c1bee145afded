"""What the launcher and the summary tell of servers that a job has gone on without."""

import os
import signal

import pytest
from test_disks import PRELUDE, await_output, await_steps, members_of

from conftest import Job, Launcher

pytestmark = pytest.mark.slow


def signal_one(job: Job, program: str, number: int) -> None:
    folder = next(
        folder for line, folder in members_of(job.process.pid) if program in line.split("\0")[0]
    )
    os.kill(int(folder.name), number)


def test_a_frozen_server_is_not_blamed_on_memory_and_is_counted_after_a_restart(
    launch: Launcher,
) -> None:
    flags = ["-s", 2, "--replicas", 1, "--timeout", 3, "--max-restarts", 1]
    job = launch.start(PRELUDE + "train('first')", workers=1, flags=flags)
    await_steps(job)
    signal_one(job, "paceline-server", signal.SIGSTOP)
    await_output(job, "Every shard has a backup again.")
    assert "out of memory" not in job.output
    signal_one(job, "python", signal.SIGKILL)
    await_output(job, "Restart 1")
    (launch.folder / "first").touch()
    assert job.status == 0, job.output
    assert (job.summary["restarts"], job.summary["failovers"]) == (1, 1)


def test_large_sums_of_rows_stay_right_through_the_loss_of_a_server(launch: Launcher) -> None:
    script = """
        import itertools, os
        import numpy as np
        from paceline import kvstore

        store = kvstore.create()
        for step in itertools.count():
            own = [np.arange(0, 30_000, rank + 1) + step for rank in range(3)]
            values = np.full((len(own[store.rank]), 16), 3, np.float32)
            call = kvstore.native_of(store).all_reduce_rows("r", own[store.rank], values, 16, True)
            ids, means = np.empty(call.count(), np.int64), np.empty((call.count(), 16), np.float32)
            call.copy_to(ids, means)
            expected, counts = np.unique(np.concatenate(own), return_counts=True)
            assert (ids == expected).all() and (means == counts[:, None]).all()
            if step == 1:
                print("under way", flush=True)
            store.all_reduce("end", ends := np.array([os.path.exists("end")], np.int64)).wait()
            if ends[0]:
                break
    """
    job = launch.start(script, workers=3, flags=["-s", 3, "--replicas", 1])
    await_output(job, "under way")
    signal_one(job, "paceline-server", signal.SIGKILL)
    await_output(job, "Every shard has a backup again.")
    (launch.folder / "end").touch()
    assert job.status == 0, job.output
    assert (job.summary["restarts"], job.summary["failovers"]) == (0, 1)
