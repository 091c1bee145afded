"""Runs the GPU kit's script on this build's programs, any of which a test may replace."""

import os
import shlex
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from conftest import PROGRAMS, TIMEOUT

SOURCES = Path(__file__).resolve().parents[2]

# Enough for the setup. The real one takes seconds to import.
TORCH_STAND_IN = """
from types import SimpleNamespace
__version__ = "0"
cuda = SimpleNamespace(is_available=lambda: {has_gpu})
backends = SimpleNamespace(cudnn=SimpleNamespace(version=lambda: 0))
"""
# A selftest that finds a card, and whose one check passes.
PASSING_SELFTEST = """
echo '{"devices": ["gpu:0 (Card, sm_90)"], "checks": 1}'
echo '{"status": "ok", "group": "layer", "type": "float32", "name": "add", "detail": "exact"}'
"""


@dataclass
class Report:
    status: int
    output: str

    def line(self, text: str) -> str:
        """The one that has the text, with single spaces."""
        lines = [" ".join(line.split()) for line in self.output.splitlines()]
        found = [line for line in lines if text in line]
        assert len(found) == 1, self.output
        return found[0]


class Kit:
    def __init__(self, script: Path, folder: Path) -> None:
        self.script = script
        self.folder = folder
        self.logs = folder / "the logs"
        self.programs = folder / "bin"
        self.programs.mkdir()
        for program in PROGRAMS.iterdir():
            (self.programs / program.name).symlink_to(program)
        # A test does the same on a host that has a GPU.
        self.replace("nvidia-smi", "exit 9")
        self.env = {**os.environ, "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
        self._python_path = self.env.get("PYTHONPATH", "")
        self._stand_in_for_torch(has_gpu=False)

    def replace(self, name: str, script: str) -> None:
        """In the shell script, "$real" is the program."""
        path = self.programs / name
        path.unlink(missing_ok=True)
        path.write_text(f"#!/bin/bash\nreal={shlex.quote(str(PROGRAMS / name))}\n{script}\n")
        path.chmod(0o755)

    def use_real_torch(self) -> None:
        self.env["PYTHONPATH"] = self._python_path

    def pretend_gpu(self) -> None:
        self._stand_in_for_torch(has_gpu=True)
        self.replace("paceline-selftest", PASSING_SELFTEST)

    def _stand_in_for_torch(self, has_gpu: bool) -> None:
        modules = self.folder / "modules"
        modules.mkdir(exist_ok=True)
        (modules / "torch.py").write_text(TORCH_STAND_IN.format(has_gpu=has_gpu))
        (modules / "numpy.py").write_text("raise ImportError('there is no NumPy')")
        self.env["PYTHONPATH"] = str(modules)

    def start(self, *arguments: object, wheel: bool = False) -> "subprocess.Popen[str]":
        source = [] if wheel else ["--programs", self.programs]
        words = [sys.executable, self.script, *source, "--out", self.logs, *arguments]
        return subprocess.Popen(
            [str(word) for word in words],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            cwd=self.folder,
            env=self.env,
        )

    def run(self, *arguments: object, wheel: bool = False) -> Report:
        return finish(self.start(*arguments, wheel=wheel))


def finish(process: "subprocess.Popen[str]") -> Report:
    try:
        output, _ = process.communicate(timeout=TIMEOUT)
    finally:
        process.terminate()
    return Report(process.returncode, output)
