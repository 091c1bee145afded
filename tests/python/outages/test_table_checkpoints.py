"""Tables in the checkpoints of real jobs."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
from test_checkpoints import saved_steps

from conftest import Job, Launcher

# Gradients depend on the rows, so a wrong row or state spreads. `during` runs once in each step.
LOOP = """
import hashlib, os, signal, numpy as np, paceline
from paceline.kvstore import FirstRows, RowOptimizer, RowPush, TableInit
kv = create()
first = FirstRows("normal", 1.0, 3)
adam, adagrad = RowOptimizer("sparse_adam"), RowOptimizer("adagrad", learning_rate=0.1)
tables = kv.init_tables([
    TableInit("users", 20_000, 8, first, adam),
    TableInit("items/é", None, 2, first, adagrad, admit_after=2, memory_limit=400_000),
])
step = kv.resumed.step if kv.resumed else 0

def kill_a_server():
    for path in Path(f"/proc/{os.getppid()}/task").glob("*/children"):
        for child in path.read_text().split():
            if "paceline-server" in Path(f"/proc/{child}/cmdline").read_text():
                return os.kill(int(child), signal.SIGKILL)
    raise AssertionError("there is no server")

def print_digest():
    digest = hashlib.sha256()
    for table in tables:
        for part in zip(*table.scan()):
            digest.update(np.concatenate(part).tobytes())
    print("digest", digest.hexdigest(), flush=True)

while True:
    if kv.regroup(step).checkpoint:
        kv.checkpoint(step)
    if step == 12:
        break
    while step < 12 and kv.begin_step(step):
        random = np.random.default_rng([step, kv.rank])
        users = random.integers(20_000, size=20_000 if step == 0 else 50)
        ids = users, random.integers(15_000, size=2000)
        found = kv.look_up(list(zip(tables, ids)), training=True)
        pushes = [RowPush(each.table, each.ids, each.wait() + 1) for each in found]
        kv.push_rows(pushes[:1]).wait()
        during(step)
        kv.push_rows(pushes[1:]).wait()
        kv.report_step(step, samples=1, seconds=0.001)
        step += 1
        kv.mark_step(step, "{}")
        if kv.checkpoint_steps and step % kv.checkpoint_steps == 0:
            kv.checkpoint(step)
if kv.rank == 0:
    print_digest()
    np.save("users.npy", tables[0].read(np.arange(20_000)))
kv.close()
"""
EVERY_OTHER = ["--checkpoint-steps", 2, "--keep-checkpoints", 99]


def table_loop(during: str = "None", store: str = "'dist_sync'") -> str:
    return (
        "from pathlib import Path\n"
        f"create = lambda: paceline.kvstore.create({store})\n"
        f"during = lambda step: {during}\n{LOOP}"
    )


def digest(job: Job) -> str:
    (found,) = re.findall(r"digest (\w+)", job.output)
    return found


def at_step(job: Job, step: int) -> Path:
    return job.run / f"checkpoints/step-{step:08}"


def test_tables_resume_on_another_number_of_servers(launch: Launcher) -> None:
    calm = launch(table_loop(), flags=["-s", 2, *EVERY_OTHER])
    assert "shared with the one before" in calm.output
    resumed = launch(table_loop(), flags=["-s", 3, "--replicas", 1, "--resume", at_step(calm, 4)])
    assert digest(resumed) == digest(calm)

    # The format is as the reference says.
    load_file = pytest.importorskip("safetensors.numpy").load_file
    last = at_step(calm, 12)
    users = json.loads((last / "manifest.json").read_text())["tables"][0]
    rows = {}
    for path in sorted(last.glob("tables-*"))[users["first_file"] :]:
        tensors = load_file(path)
        rows.update(zip(tensors["ids/users"].tolist(), tensors["values/users"], strict=True))
    assert len(rows) == users["rows_held"] > 15_000
    assert np.array_equal(np.load(launch.folder / "users.npy")[list(rows)], list(rows.values()))


@pytest.mark.slow
def test_tables_outlast_lost_servers_and_a_failed_job(launch: Launcher) -> None:
    calm = launch(table_loop(), flags=["--checkpoint-steps", 0])
    with_backups = ["-s", 2, "--replicas", 1]
    kill = "step == 4 and kv.rank == 0 and kill_a_server()"
    job = launch(table_loop(kill), flags=[*with_backups, *EVERY_OTHER])
    assert "backup" in job.output and digest(job) == digest(calm)
    step = next(step for step in saved_steps(job) if step >= 4)
    # The backups must have had the rows that were restored.
    kill = f"step == {step} and kv.rank == 0 and kill_a_server()"
    resumed = launch(table_loop(kill), flags=[*with_backups, "--resume", at_step(job, step)])
    assert "backup" in resumed.output and digest(resumed) == digest(calm)

    fail = "step == 9 and not kv.resumed and 1 / 0"
    job = launch(table_loop(fail), flags=["-s", 2, "--max-restarts", 1, "--checkpoint-steps", 5])
    assert saved_steps(job)[:2] == [5, 8] and digest(job) == digest(calm), job.output


@pytest.mark.slow
def test_tables_are_saved_by_time_in_async_mode(launch: Launcher) -> None:
    script = table_loop("__import__('time').sleep(0.02)", "'dist_async'")
    job = launch(script, workers=1, flags=["-s", 2, "--checkpoint-minutes", 0.0005])
    resumed = launch(script, workers=1, flags=["--resume", job.run])
    assert saved_steps(job) and digest(resumed) == digest(job)
