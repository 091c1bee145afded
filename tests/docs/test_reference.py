"""The generated pages are up to date. PYTHONPATH leads to the built package."""

import runpy
from pathlib import Path

import paceline

PROGRAMS = (Path(paceline.__file__).parent / "bin").resolve()
ROOT = Path(__file__).absolute().parents[2]


def test_the_reference_follows_the_help_and_the_docstrings() -> None:
    pages = runpy.run_path(str(ROOT / "scripts/reference.py"))["pages"](PROGRAMS)
    for path, text in pages.items():
        mend = f"python3 scripts/reference.py {PROGRAMS}"
        assert path.read_text(encoding="utf-8") == text, f"{path.name} is stale. Run: {mend}"
