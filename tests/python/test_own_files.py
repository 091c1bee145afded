"""The user's own files in the run directory."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from conftest import PROGRAMS, Launcher

NAMES = [
    *("summary.json", "report.html", "trace.json", "status.json", "status.json.new"),
    *("metrics.jsonl", "model.json", "model.safetensors", "tensorboard/events.out.tfevents.1.host"),
    *("logs/worker-0.log", "logs/scheduler.log", "logs/join-1/notes"),
    *("checkpoints/step-00000002/model.safetensors", "checkpoints/last.ckpt"),
]
TRAINS = """
import os, sys, numpy as np, paceline
kv = paceline.kvstore.create()
w = np.ones(4, np.float32)
kv.init("w", w)
kv.regroup(0)
for step in range(2):
    kv.begin_step(step)
    kv.pushpull("w", w, out=w)
    kv.report_step(step, samples=1, seconds=0.1, metrics={"loss": 1})
"""


def contents(folder: Path) -> dict[Path, bytes]:
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def report(*arguments: object) -> "subprocess.CompletedProcess[str]":
    command = [str(word) for word in (PROGRAMS / "paceline", "report", *arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=False)


@pytest.mark.parametrize("linked", [False, True])
def test_no_run_and_no_report_replaces_a_file_of_the_user(
    launch: Launcher, tmp_path: Path, linked: bool
) -> None:
    out = tmp_path / "out"
    for number, name in enumerate(NAMES):
        (out / name).parent.mkdir(parents=True, exist_ok=True)
        if linked:
            (out / name).symlink_to(tmp_path / f"target{number}")
        (out / name).write_text('{"status": "ok"}\n')
    before = contents(out)
    flags = ["--out", out, "--trace"]
    assert "not Paceline's" in launch(TRAINS, workers=1, flags=flags, check=False).output
    script = TRAINS + "kv.checkpoint(2)\n"
    for _ in range(2):
        job = launch(script, workers=1, flags=[*flags, "--overwrite"])
    assert f"Look in {out}/paceline-run for this run's model.safetensors" in job.output
    summary = json.loads((out / "paceline-run/summary.json").read_text())
    assert (summary["steps"], summary["model"]) == (2, "paceline-run/model.safetensors")
    assert (out / "checkpoints/step-00000002-paceline/manifest.json").exists()
    launch("raise SystemExit(9)", workers=1, flags=[*flags, "--resume", "auto"], check=False)
    assert "paceline-run/report.html" in report(out).stdout
    assert "is not replaced" in report(out, "--out", out / "report.html").stderr
    assert before.items() <= contents(out).items()
    assert all((out / name).is_symlink() == linked for name in NAMES)


def test_a_script_may_save_its_model_in_the_run_directory(launch: Launcher, tmp_path: Path) -> None:
    safetensors = pytest.importorskip("safetensors.numpy")
    saves = """
from safetensors.numpy import save_file
save_file({"w": w + 1}, "out/model.safetensors", {"format": "pt"})
"""
    for flags in ([], ["--overwrite"]):
        launch(TRAINS + saves, workers=1, flags=["--out", "out", *flags])
        assert safetensors.load_file(tmp_path / "out/model.safetensors")["w"][0] == 2
        assert safetensors.load_file(tmp_path / "out/paceline-run/model.safetensors")["w"][0] == 1


def test_overwrite_reuses_its_own_names_and_spares_a_backup_of_hard_links(
    launch: Launcher, tmp_path: Path
) -> None:
    out, backup = tmp_path / "out", tmp_path / "backup"
    launch(TRAINS, workers=1, flags=["--out", out, "--trace"])
    backup.mkdir()
    for number, path in enumerate(contents(out)):
        os.link(path, backup / str(number))
    before = contents(backup)
    launch(TRAINS, workers=1, flags=["--out", out, "--trace", "--overwrite"])
    assert contents(backup) == before
    assert not (out / "paceline-run").exists()


def test_a_job_that_fails_before_its_first_step_keeps_no_other_out(launch: Launcher) -> None:
    fails = TRAINS.replace("kv.regroup(0)", "raise ValueError")
    assert launch(fails, workers=1, flags=["--out", "out"], check=False).status == 1
    launch(TRAINS, workers=1, flags=["--out", "out"])


def test_a_job_fails_if_its_last_checkpoint_is_missing(launch: Launcher, tmp_path: Path) -> None:
    (tmp_path / "out").mkdir()
    (tmp_path / "out/checkpoints").write_text("mine")
    job = launch(TRAINS + "kv.checkpoint(2)\n", workers=1, flags=["--out", "out"], check=False)
    assert job.status == 1
    assert "its last checkpoint was not saved" in job.output
    assert "The model is in out/model.safetensors" in job.output
