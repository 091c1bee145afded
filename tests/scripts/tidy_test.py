"""Batching must neither hide a finding of clang-tidy nor make one up. `./run lint` runs this."""

import json
import shutil
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
NAMES = ("a.cpp", "b.cpp", "c.cpp")
CLEAN = '#include "common/shared.h"\n\nint main() { return 0; }\n'


def tidy(additions: dict[str, str]) -> "subprocess.CompletedProcess[str]":
    """Of three clean files and their header, each with what `additions` has for it."""
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        shutil.copy(ROOT / ".clang-tidy", root)
        (root / "common").mkdir()
        for name, text in {"shared.h": "#pragma once\n", **dict.fromkeys(NAMES, CLEAN)}.items():
            (root / "common" / name).write_text(text + additions.get(name, ""), encoding="utf-8")
        files = [f"common/{name}" for name in NAMES]
        commands = [
            {"directory": folder, "file": f"{root}/{file}", "command": f"c++ -I{root} -c {file}"}
            for file in files
        ]
        (root / "compile_commands.json").write_text(json.dumps(commands), encoding="utf-8")
        words = [sys.executable, str(ROOT / "scripts/tidy.py"), folder, "1", *files]
        return subprocess.run(words, cwd=root, capture_output=True, text=True, check=False)


class Batches(unittest.TestCase):
    def test_clean_files_pass_as_one_batch(self) -> None:
        result = tidy({})
        self.assertEqual((result.returncode, result.stdout + result.stderr), (0, ""))

    def test_a_finding_is_named_with_its_own_file_and_line(self) -> None:
        faults = {
            "int* pointer = 0;\n": "modernize-use-nullptr",
            "namespace one {}\nnamespace unused = one;\n": "misc-unused-alias-decls",
            '#include "common/shared.h"\n': "readability-duplicate-include",
            "int broken = unknown;\n": "clang-diagnostic-error",
        }
        for name in NAMES:
            for text, check in faults.items():
                with self.subTest(name=name, check=check):
                    result = tidy({name: text})
                    line = (CLEAN + text).count("\n")
                    self.assertEqual(result.returncode, 1)
                    self.assertRegex(result.stdout, rf"common/{name}:{line}:\d+: error: .*{check}")

    def test_a_finding_in_a_header_is_named_beside_one_in_a_file(self) -> None:
        result = tidy({"shared.h": "typedef int Count;\n", "b.cpp": "int* pointer = 0;\n"})
        self.assertIn("shared.h:2:1: error", result.stdout)
        self.assertIn("b.cpp:4:16: error", result.stdout)
        self.assertEqual(tidy({"shared.h": "typedef int Count;\n"}).returncode, 1)

    def test_files_that_clash_pass_apart(self) -> None:
        # Indented, so that the script does not foresee the clash.
        result = tidy(dict.fromkeys(NAMES, " struct Twice {};\n"))
        self.assertEqual(result.returncode, 0)
        self.assertIn("passed only in parts", result.stdout)


if __name__ == "__main__":
    unittest.main()
