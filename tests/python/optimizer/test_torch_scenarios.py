"""The GPU kit's scenarios, which compare jobs with plain PyTorch, and the kit's way to run them."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

import paceline
from conftest import PROGRAMS, ROOT
from gpu_kit.torch_scenarios import comparisons, overhead
from gpu_kit.torch_scenarios.catalog import SCENARIOS
from gpu_kit.torch_scenarios.interrupts import TO_WORKER
from gpu_kit.torch_scenarios.job import Job, JobError
from gpu_kit.torch_scenarios.rows import Rows

PACKAGE = Path(paceline.__file__).absolute().parents[1]
# The scenarios of other modules and stores are slow.
QUICK = {
    f"gpu_kit.torch_scenarios.{kind}_scenarios"
    for kind in ("clipping", "exact", "optimizer", "sparse", "tensor")
}


@pytest.fixture(autouse=True)
def environment(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(PROGRAMS), prepend=os.pathsep)
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}{os.pathsep}{PACKAGE}")


def parse(output):
    return {row["name"]: row for row in map(json.loads, output.splitlines())}


@pytest.fixture(scope="module")
def rows(request, tmp_path_factory):
    """Of the selected tests. They share jobs, as in the kit: a job takes seconds to start."""
    folder = tmp_path_factory.mktemp("scenarios")
    kit = shutil.make_archive(folder / "kit", "zip", ROOT, "gpu_kit")
    names = [each.callspec.params["name"] for each in request.session.items if is_row(each)]
    options = ["--device", request.config.getoption("--device"), "--only", *names]
    result = subprocess.run(
        [sys.executable, "-m", "gpu_kit.torch_scenarios", *options],
        cwd=folder,
        env={
            **os.environ,
            "PATH": f"{PROGRAMS}{os.pathsep}{os.environ['PATH']}",
            "PYTHONPATH": f"{kit}{os.pathsep}{PACKAGE}",
        },
        stdout=subprocess.PIPE,
        text=True,
    )
    found = parse(result.stdout)
    assert result.returncode == any(row["status"] == "failed" for row in found.values())
    return found


def is_row(test):
    return getattr(test, "function", None) in (test_scenario, test_interrupt)


def case(each):
    quick = each.store == "sync" and each.function.__module__ in QUICK
    return pytest.param(
        each.name, id=each.function.__name__, marks=[] if quick else pytest.mark.slow
    )


@pytest.mark.parametrize("name", [case(each) for each in SCENARIOS.values()])
def test_scenario(rows, name, device):
    """Training equals that of one process that takes all batches."""
    if SCENARIOS[name].needs_gpu and device == "cpu":
        assert rows[name]["status"] == "not run"
        pytest.skip("it needs a GPU")
    assert rows[name]["status"] == "ok", rows[name]["detail"]
    end = rows[f"the {SCENARIOS[name].store} job ends well"]
    assert end["status"] == "ok", end["detail"]


# The launcher's own tests cover Ctrl-C to it.
@pytest.mark.slow
@pytest.mark.parametrize("name", [TO_WORKER])
def test_interrupt(rows, name):
    assert rows[name]["status"] == "ok", rows[name]["detail"]


# Python runs this at the start of every process.
PLANTED = """
import dataclasses, os

if os.environ.get("RANK") == "1":
    from paceline.kvstore import KVStore

    def exchange(store, calls, real=KVStore.exchange):
        if isinstance(calls, list) and calls[0].optimizer.rule == "assign":
            calls = [dataclasses.replace(call, weight=1.0001) for call in calls]
        return real(store, calls)

    def all_reduce(store, name, *arguments, real=KVStore.all_reduce, **options):
        if name.startswith("overflows"):
            raise OSError("the planted crash")
        return real(store, name, *arguments, **options)

    KVStore.exchange, KVStore.all_reduce = exchange, all_reduce
"""


@pytest.mark.slow
def test_a_wrong_result_and_a_crash_each_fail_only_their_own_row(tmp_path, capsys, device):
    (tmp_path / "sitecustomize.py").write_text(PLANTED)
    table, chosen = Rows(), [each for name, each in SCENARIOS.items() if "the update runs" in name]
    comparisons.compare(table, device, "sync", chosen)
    wrong, right, crashed = parse(capsys.readouterr().out).values()
    assert (wrong["name"], wrong["status"]) == ("the update runs on the workers", "failed")
    assert "wrong with workers" in wrong["detail"]
    assert right["status"] == "ok"
    assert crashed["status"] == "failed" and "the planted crash" in crashed["detail"]
    assert table.failed


@pytest.mark.parametrize(
    ("crashes", "statuses"),
    [
        ([1], ["ok", "failed", "ok", "ok", "ok", "ok"]),
        ([0, 1, 2, 3], ["failed"] * 4 + ["not run"]),
        (["started"], ["failed"] + ["not run"] * 5),
    ],
)
def test_a_new_job_takes_over_after_a_crash(monkeypatch, capsys, crashes, statuses):
    chosen = list(SCENARIOS.values())[:5]
    fatal = [chosen[each].name if isinstance(each, int) else each for each in crashes]

    def launch(module, arguments):
        subjects = iter(["started", *arguments[2:]])

        def receive(subject, seconds):
            assert subject == next(subjects)
            if subject in fatal:
                raise JobError("it crashed")
            return [{"mismatches": {}, "difference": 0, "notes": []}]

        return contextlib.nullcontext(mock.Mock(receive=receive))

    monkeypatch.setattr(comparisons, "launch", launch)
    comparisons.compare(Rows(), "cpu", "sync", chosen)
    assert [row["status"] for row in parse(capsys.readouterr().out).values()] == statuses


def test_a_row_whose_second_worker_hangs_runs_out_of_time(tmp_path):
    (tmp_path / "worker0.jsonl").write_text('{"subject": "row"}\n')
    (tmp_path / "worker1.jsonl").write_text('{"subject": "ro')
    with pytest.raises(JobError, match="no result within 0 s"):
        Job(mock.Mock(poll=lambda: None), tmp_path, workers=2).receive("row", 0)


@pytest.mark.slow
def test_the_cost_over_plain_pytorch_is_measured(capsys, device):
    overhead.measure(Rows(), device, workers=1)
    found = parse(capsys.readouterr().out)
    assert [row["status"] for row in found.values()] == ["ok", "ok"], found
    assert "of the speed of plain PyTorch" in found["cost of servers, one worker"]["detail"]
