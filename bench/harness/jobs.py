"""Reads what a job left in its run directory."""

import json
from pathlib import Path
from typing import Any


def read_summary(directory: Path) -> Any:
    return json.loads((directory / "summary.json").read_text(encoding="utf-8"))


def read_events(directory: Path, kind: str) -> list[Any]:
    """The lines of metrics.jsonl that are of one kind, such as "train" or "epoch"."""
    lines = (directory / "metrics.jsonl").read_text(encoding="utf-8").splitlines()
    return [event for event in map(json.loads, lines) if event["event"] == kind]
