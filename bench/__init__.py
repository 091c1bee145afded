"""The benchmarks behind `./run bench`. `catalogue.py` lists them."""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
