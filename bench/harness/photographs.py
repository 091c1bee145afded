"""A data set of a given size, from any folder of photographs."""

import os
from pathlib import Path

from bench.harness.processes import MeasurementError

CLASSES = 10


def link_photographs(images: Path, count: int, folder: Path) -> None:
    """Fills class folders with links to JPEGs taken evenly from `images`, repeated if need be."""
    found = sorted(
        path.resolve()
        for parent, _, names in os.walk(images, followlinks=True)
        for path in (Path(parent, name) for name in names)
        if path.suffix.lower() in {".jpg", ".jpeg"} and not path.name.startswith(".")
    )
    if not found:
        raise MeasurementError(f"{images} holds no JPEG files")
    for number in range(count):
        link = folder / f"class{number % CLASSES}" / f"{number}.jpg"
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(found[number * len(found) // count])
