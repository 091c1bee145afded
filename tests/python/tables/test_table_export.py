"""Tables in the model file and in what tells of a run, and the stop when they outgrow memory."""

import json
import os
import re
import resource
import signal
import subprocess
import sys
import time
import urllib.request
from pathlib import Path
from typing import Any

import numpy as np
import pytest

from conftest import PROGRAMS, TIMEOUT, Job, Launcher

PRELUDE = """
import itertools, os, sys, time
import numpy as np, paceline
from paceline.kvstore import FirstRows, ModelTensor, RowOptimizer, RowPush, RowSparse, TableInit

kv = paceline.kvstore.create()
SGD = RowOptimizer("sgd", learning_rate=0.5)
FIRST = FirstRows("normal", 1.0, 3)

def push(table, ids):
    kv.push_rows([RowPush(table, ids, np.ones((len(ids), table.width), "f"))]).wait()
"""

TRAINING = """
kv.init("dense", np.arange(3, dtype="f"))
kv.init("sparse", RowSparse(np.array([2]), np.ones((1, 2, 3), "f"), (4, 2, 3)))
users, items, vast, _ = kv.init_tables([
    TableInit("users", 50_000, 8, FIRST, SGD),
    TableInit("items", None, 4, FIRST, SGD, admit_after=2),
    TableInit("vast", 2**50, 4, FIRST, SGD),
    TableInit("scratch", None, 4, saved=False),
])
for step in range(4):
    ids = np.arange(100) + 100 * kv.rank
    kv.look_up([(users, ids)], training=True)[0].wait()
    push(users, ids)
    push(items, np.append(-ids, 1000 + step))
    push(vast, ids << 40)
if kv.rank == 0:
    listed = {name: np.concatenate([ids for ids, _ in table.scan()])
              for name, table in (("items", items), ("vast", vast))}
    np.savez("expected", users=users.read(np.arange(50_000)),
             items=items.read(listed["items"]), items_ids=listed["items"],
             vast=vast.read(listed["vast"]), vast_ids=listed["vast"])
    if "own" in sys.argv:
        odd = ModelTensor("odd", "U8", [3], lambda: np.arange(3, dtype=np.uint8))
        kv.save_model([odd], {"net.": "users"})
"""


def load_model(job: Job) -> dict[str, Any]:
    safetensors = pytest.importorskip("safetensors.numpy")
    return dict(safetensors.load_file(job.run / "model.safetensors"))


def wait_until(job: Job, condition: Any) -> Any:
    deadline = time.monotonic() + TIMEOUT
    while not (result := condition()):
        assert job.process.poll() is None, job.output
        assert time.monotonic() < deadline, job.output
        time.sleep(0.05)
    return result


def server_pids(job: Job) -> list[int]:
    """Those among the launcher's descendants."""
    found, pids = [], [job.process.pid]
    while pids:
        process = Path(f"/proc/{pids.pop()}")
        if (process / "exe").resolve().name == "paceline-server":
            found.append(int(process.name))
        for children in process.glob("task/*/children"):
            pids += map(int, children.read_text().split())
    return found


def test_the_file_has_what_a_look_up_reads_on_any_number_of_servers(launch: Launcher) -> None:
    one, three = (launch(PRELUDE + TRAINING, flags=["-s", servers]) for servers in (1, 3))
    model, expected = load_model(three), np.load(launch.folder / "expected.npz")
    assert sorted(model) == [
        *("dense", "items.ids", "items.weight", "sparse", "users.weight", "vast.ids", "vast.weight")
    ]
    for name in expected:
        tensor = model[name.replace("_", ".") if "_" in name else f"{name}.weight"]
        np.testing.assert_array_equal(tensor, expected[name], strict=True)
    assert sorted(model["items.ids"]) == list(range(-199, 1))
    assert model["dense"].tolist() == [0, 1, 2]
    assert model["sparse"].sum(axis=(1, 2)).tolist() == [0, 0, 6, 0]
    assert "no room for all rows of table 'vast'" in three.output
    files = [(job.run / "model.safetensors").read_bytes() for job in (one, three)]
    assert files[0] == files[1]
    assert not list(three.run.glob(".model-draft*"))

    tables = {table["name"]: table for table in three.summary["tables"]}
    users, items = tables["users"], tables["items"]
    assert (users["rows"], users["most_rows"], users["updates"]) == (200, 50_000, 4)
    assert users["rows_pushed_per_step"] == 200
    assert users["bytes"] > 200 * 8 * 4
    assert (items["rows"], items["waiting"], items["most_rows"]) == (200, 4, None)
    assert three.summary["steps"] == 4
    assert re.search(r"Table 'items': 200 rows in .*, 4 waiting for admission", three.output)
    assert "200 of 50,000" in (three.run / "report.html").read_text()


def test_tables_join_the_model_that_a_worker_sends(launch: Launcher) -> None:
    model = load_model(launch(PRELUDE + TRAINING, "own", flags=["-s", 2]))
    expected = np.load(launch.folder / "expected.npz")
    assert sorted(model) == [
        "items.ids",
        "items.weight",
        "net.weight",
        "odd",
        "vast.ids",
        "vast.weight",
    ]
    np.testing.assert_array_equal(model["net.weight"], expected["users"])
    assert model["odd"].tolist() == [0, 1, 2]


def test_a_server_that_is_lost_during_the_export_costs_no_row(launch: Launcher) -> None:
    script = """
(table,) = kv.init_tables([TableInit("users", 1000, 4, FirstRows(), SGD)])
push(table, np.arange(1000))
open("trained", "w").close()
while not os.path.exists("frozen"):
    time.sleep(0.01)
"""
    job = launch.start(PRELUDE + script, workers=1, flags=["-s", 2, "--replicas", 1])
    wait_until(job, (launch.folder / "trained").exists)
    server = server_pids(job)[0]
    os.kill(server, signal.SIGSTOP)
    (launch.folder / "frozen").touch()
    status = job.run / "status.json"
    wait_until(job, lambda: status.exists() and "finishing" in status.read_text())
    os.kill(server, signal.SIGKILL)
    assert job.status == 0, job.output
    assert job.summary["failovers"] == 1
    np.testing.assert_array_equal(load_model(job)["users.weight"], np.full((1000, 4), -0.5))


@pytest.mark.slow
def test_plain_pytorch_loads_the_model_with_embeddings_of_its_own(launch: Launcher) -> None:
    pytest.importorskip("torch")
    script = """
import torch, paceline.torch
from torch import nn

users = paceline.torch.Embedding(1000, 4, padding_idx=0, optimizer="adagrad", lr=0.1)
model = nn.ModuleDict({"users": users, "tied": users, "head": nn.Linear(4, 1)})
optimizer = paceline.torch.DistributedOptimizer(torch.optim.SGD(model.parameters(), 0.1), model)
for step in range(3):
    optimizer.zero_grad()
    model.head(users(torch.arange(10))).sum().backward()
    optimizer.step()
torch.save(model.state_dict(), "final.pt")
"""
    job = launch(script, workers=1, flags=["-s", 2])
    import torch
    from safetensors.torch import load_file

    users = torch.nn.Embedding(1000, 4, padding_idx=0)
    plain = torch.nn.ModuleDict({"users": users, "tied": users, "head": torch.nn.Linear(4, 1)})
    plain.load_state_dict(load_file(job.run / "model.safetensors"))
    final = torch.load(launch.folder / "final.pt")
    torch.testing.assert_close(plain.state_dict(), final, rtol=0, atol=0)


def test_a_running_job_shows_its_tables_and_counts_their_traffic(launch: Launcher) -> None:
    script = """
(table,) = kv.init_tables([TableInit("users", None, 32, FIRST, SGD)])
ids, done = np.arange(1000), np.zeros(1, np.int64)
for step in itertools.count():
    began = time.monotonic()
    kv.look_up([(table, ids)], training=True)[0].wait()
    push(table, ids)
    time.sleep(0.01)
    kv.report_step(step, samples=1, seconds=time.monotonic() - began)
    done[0] = os.path.exists("seen")
    kv.all_reduce("done", done).wait()
    if done[0]:
        break
"""
    job = launch.start(PRELUDE + script, flags=["-s", 2, "--metrics-port", 0])
    metrics = job.run / "metrics.jsonl"
    wait_until(job, lambda: metrics.exists() and '"tables"' in metrics.read_text())
    command = [PROGRAMS / "paceline", "status", job.run]
    wait_until(
        job,
        lambda: (
            "table users: 1000 rows in "
            in subprocess.run(command, capture_output=True, text=True, check=False).stdout
        ),
    )
    (url,) = re.findall(r"Metrics are at (http://127.0.0.1:\S+)", job.output)
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as page:
        assert 'paceline_table_rows{table="users"} 1000\n' in page.read().decode()
    (launch.folder / "seen").touch()
    assert job.status == 0, job.output
    (events,) = (job.run / "tensorboard").glob("events*")
    assert b"table_rows/users" in events.read_bytes()
    accounts = job.summary["accounts"]
    assert len(accounts["servers"]) == 2
    assert accounts["row_bytes_per_step"]["reply"] == pytest.approx(1000 * 32 * 4, rel=0.2)
    assert accounts["links"][0]["bytes_sent_per_step"] > 1.5 * 1000 * 32 * 4
    plan = subprocess.run(
        [PROGRAMS / "paceline", "plan", job.run], capture_output=True, text=True, check=False
    )
    assert "rows of embeddings" in plan.stderr


GROWING = """
(table,) = kv.init_tables([TableInit("users", None, 1024, FirstRows(), SGD)])
step = kv.resumed.step if kv.resumed else 0
if kv.resumed:
    assert table.count() == 256 * step
    sys.exit()
push(table, np.arange(256))
open("ready", "w").close()
while not os.path.exists("limited"):
    time.sleep(0.01)
regroups = "regroups" in sys.argv
if regroups:
    kv.regroup(step)
while step < 2000:
    if regroups and not kv.begin_step(step):
        if kv.regroup(step).stop:
            kv.checkpoint(step)
            break
        continue
    push(table, np.arange(256) + 256 * step)
    kv.report_step(step, samples=1, seconds=0.01)
    step += 1
"""


@pytest.mark.slow
@pytest.mark.parametrize("program", ["regroups", "plain"])
def test_a_table_that_cannot_fit_stops_the_job(launch: Launcher, program: str) -> None:
    # Like that of a table that fills a host, the checkpoint takes longer than --stop-timeout.
    flags = ["-s", 1, "--max-restarts", 2, "--stop-timeout", 0.01]
    job = launch.start(PRELUDE + GROWING, program, workers=1, flags=flags)
    wait_until(job, (launch.folder / "ready").exists)
    (server,) = server_pids(job)
    used = int(Path(f"/proc/{server}/statm").read_text().split()[0]) * resource.getpagesize()
    resource.prlimit(server, resource.RLIMIT_AS, (used + (400 << 20),) * 2)
    (launch.folder / "limited").touch()
    assert job.status == 1, job.output
    error = job.summary["error"]
    assert re.match(
        r"table 'users' does not fit in the memory of server 0 \(.+\)\. It takes", error
    )
    assert "memory_limit" in error
    assert error.splitlines()[0] in job.output
    assert job.summary["restarts"] == 0
    assert ("--resume" in error) == (program == "regroups")
    if program == "regroups":
        (checkpoint,) = (job.run / "checkpoints").glob("step-*")
        step = json.loads((checkpoint / "manifest.json").read_text())["step"]
        assert step == job.summary["steps"] > 100
        resumed = launch(PRELUDE + GROWING, workers=1, flags=["-s", 2, "--resume", checkpoint])
        assert len(load_model(resumed)["users.ids"]) == 256 * step


def test_a_store_that_runs_alone_raises_before_its_table_takes_all_memory() -> None:
    script = """
import resource
(table,) = kv.init_tables([TableInit("users", None, 1024, FirstRows(), SGD)])
push(table, np.arange(256))
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + (300 << 20),) * 2)
for step in range(2000):
    push(table, np.arange(256) + 256 * step)
"""
    command = [sys.executable, "-c", PRELUDE + script]
    result = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT, check=False)
    assert result.returncode == 1
    assert "Error: table 'users' does not fit in the memory of " in result.stderr
