"""Puts the package `bench` on the path. These tests need no build."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).absolute().parents[2]))
