import os

import pytest

from bench.harness import processes
from bench.harness.processes import Command, MeasurementError, run, run_together


def test_a_command_gives_its_last_line_of_json():
    assert run("sh", "-c", 'echo {}; echo "$LINE"; echo end', LINE='{"a": 1}').json() == {"a": 1}


def test_a_failure_is_named_and_stops_the_other_commands(tmp_path):
    pid = tmp_path / "pid"
    waiting = Command(["sh", "-c", f"echo $$ >{pid}; exec sleep 600"])
    failing = Command(["sh", "-c", f"until [ -s {pid} ]; do sleep 0.01; done; echo why; exit 3"])
    with pytest.raises(MeasurementError, match="status 3:\nwhy"):
        run_together([waiting, failing])
    with pytest.raises(ProcessLookupError):
        os.kill(int(pid.read_text()), 0)


def test_a_command_that_hangs_is_given_up(monkeypatch):
    monkeypatch.setattr(processes, "TIME_LIMIT_SECONDS", 0.05)
    with pytest.raises(MeasurementError, match="no result within"):
        run("sleep", 600)
