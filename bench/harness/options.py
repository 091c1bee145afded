"""The command-line options that several benchmarks take.

An option whose destination is `only` makes a run partial: it then replaces only its own cases in
the results file.
"""

from argparse import ArgumentParser, ArgumentTypeError
from pathlib import Path


def positive(text: str) -> int:
    if int(text) < 1:
        raise ArgumentTypeError("must be at least 1")
    return int(text)


def add_repeats(parser: ArgumentParser) -> None:
    parser.add_argument("--repeats", type=positive, default=3, help="runs of each side (3)")


def add_only(parser: ArgumentParser) -> None:
    parser.add_argument("--only", default="", metavar="TEXT", help="the cases with it in the name")


def add_repeats_and_only(parser: ArgumentParser) -> None:
    add_repeats(parser)
    add_only(parser)


def add_images(parser: ArgumentParser) -> None:
    about = "JPEG photographs, at any depth"
    parser.add_argument("--images", type=Path, required=True, metavar="FOLDER", help=about)
