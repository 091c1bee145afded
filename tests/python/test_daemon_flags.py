"""The flags of a scheduler or a server that is started by hand."""

import subprocess
from pathlib import Path

import pytest

from conftest import PROGRAMS, TIMEOUT


@pytest.mark.parametrize(
    ("line", "error"),
    [
        ("scheduler -n 1 --rejoin-timeout 5", "needs --min-workers"),
        ("scheduler -n 1 --host 127.0.0.1 --interface lo", "not both"),
        ("server --scheduler 127.0.0.1 --host 127.0.0.1 --interface lo", "not both"),
        ("server --scheduler 127.0.0.1 --last-port 9100", "needs a --port"),
    ],
)
def test_one_that_would_have_no_effect_is_refused(tmp_path: Path, line: str, error: str) -> None:
    role, *flags = line.split()
    command = [str(PROGRAMS / f"paceline-{role}"), *flags]
    said = subprocess.run(
        command, cwd=tmp_path, capture_output=True, text=True, timeout=TIMEOUT, check=False
    )
    assert said.returncode == 2 and error in said.stderr
