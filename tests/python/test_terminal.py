"""Names cannot steer the terminal, and a script's own output can."""

import json
import subprocess
from pathlib import Path

from conftest import PROGRAMS, Launcher

NAME = "a\x1b]0;title\x07\x9b2J\u202e"
SHOWN = r"a\x1b]0;title\x07\u009b2J\u202e"


def test_names_are_spelled_out_and_a_scripts_colours_pass(launch: Launcher) -> None:
    script = f"""
        import numpy as np, paceline

        name = {NAME!a}
        print("\\x1b[32mgreen\\x1b[0m")
        kv = paceline.kvstore.create()
        kv.describe({{name: name}}, warnings=[name], log_every=1)
        kv.init(name, np.ones(1, "f"))
        kv.report_step(0, samples=1, seconds=1, metrics={{name: 1}})
        kv.report_validation(0, samples=1, metrics={{name: 1}})
        kv.pull(name + "?", np.ones(1, "f"))
    """
    job = launch(script, workers=1, flags=["--print-placement"], check=False)
    assert job.status == 1 and f"key '{SHOWN}?' was never" in job.output, job.output
    assert job.output.count(SHOWN) >= 6 and "\x1b[32mgreen\x1b[0m" in job.output
    assert not any(code in job.output for code in ("\x1b]", "\x07", "\x9b", "\u202e"))


def test_status_spells_out_what_it_reads_from_a_file(tmp_path: Path) -> None:
    summary = {"status": "failed", "workers": 1, "servers": 1, "step_ms": None, "error": NAME}
    (tmp_path / "summary.json").write_text(json.dumps(summary))
    command = [PROGRAMS / "paceline", "status", tmp_path]
    said = subprocess.run(command, capture_output=True, text=True, check=False)
    assert said.stderr.endswith(f"has failed: {SHOWN}\n")
