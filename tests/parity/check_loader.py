#!/usr/bin/env python3
"""Compares Paceline's input with Pillow's, PyTorch's and MXNet's, on a folder of photographs.

The first photograph is also saved in every other format, and in every EXIF orientation.
It downloads timm/resnet50.a1_in1k from Hugging Face, unless --weights names a copy.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy
import torch
import torchvision
from huggingface_hub import hf_hub_download  # type: ignore[import-not-found, unused-ignore]
from PIL import Image
from safetensors.torch import load_file
from torchvision import transforms

from image_variants import ORIENTATION, as_pillow_reads, saved, variants

ROOT = Path(__file__).resolve().parents[2]
MOST_IMAGES = 100
MOST_DIFFERENCE = 1.0  # in 255
LEAST_AGREEMENT = 0.98
SAMPLE = numpy.dtype([("label", "<i4"), ("pixels", "u1", (224, 224, 3))])
PREPARE = transforms.Compose([transforms.Resize(256), transforms.CenterCrop(224)])


def run(*words: str | int | Path) -> str:
    done = subprocess.run([str(word) for word in words], capture_output=True, text=True)
    if done.returncode != 0:
        sys.exit(f"error: {words[0]} failed:\n{done.stdout}{done.stderr}")
    return done.stdout


def pillow_pixels(files: Sequence[Path]) -> Any:
    return numpy.stack([numpy.array(PREPARE(as_pillow_reads(file.read_bytes()))) for file in files])


def is_stored_upright(file: Path) -> bool:
    with Image.open(file) as image:
        return image.format in ("JPEG", "MPO", "PNG") and image.getexif().get(ORIENTATION, 1) < 2


class Checks:
    def __init__(self, build: Path, scratch: Path) -> None:
        self._build = build
        self._scratch = scratch
        self._generated: list[Path] = []
        self.failed = 0

    def _conclude(self, holds: bool, text: str) -> None:
        print(f"{'ok    ' if holds else 'FAILED'}  {text}", flush=True)
        self.failed += not holds

    def _pack(self, files: Sequence[Path], labels: Sequence[int]) -> Path:
        listing, records = self._scratch / "images.lst", self._scratch / "images.rec"
        lines = [f"{key}\t{labels[key]}\t{file}\n" for key, file in enumerate(files)]
        listing.write_text("".join(lines))
        run(self._build / "bin/paceline-pack", listing, records, "--overwrite")
        return records

    def _load(self, data: Path) -> Any:
        run(self._build / "tests/bin/pixels_probe", data, self._scratch / "pixels")
        return numpy.fromfile(self._scratch / "pixels", SAMPLE)

    def pixels(self, what: str, files: Sequence[Path], data: Path) -> None:
        ours = self._load(data)["pixels"]
        differences = numpy.abs(ours.astype(int) - pillow_pixels(files)).mean(axis=(1, 2, 3))
        self._conclude(
            differences.max() < MOST_DIFFERENCE,
            f"{len(files)} {what} differ from Pillow's by {differences.mean():.2f} in 255, "
            f"and the worst by {differences.max():.2f}",
        )

    def photographs(self, files: Sequence[Path]) -> None:
        folder = self._scratch / "photographs/class"
        folder.mkdir(parents=True)
        for number, file in enumerate(files):
            (folder / f"{number:03}.jpg").symlink_to(file)
        self.pixels("photographs", files, folder.parent)

    def formats(self, photograph: Path) -> None:
        """The files are read as they are, which the packer would not leave them."""
        image = as_pillow_reads(photograph.read_bytes())
        groups = variants(image) | {"one-pixel": {"plain": saved(image.resize((1, 1)), "JPEG")}}
        for group, contents in groups.items():
            folder = self._scratch / group / "class"
            folder.mkdir(parents=True)
            files = [folder / f"{number:02}.JPEG" for number in range(len(contents))]
            for file, content in zip(files, contents.values(), strict=True):
                file.write_bytes(content)
            self.pixels(f"{group} files", files, folder.parent)
            self._generated += files

    def predictions(self, files: Sequence[Path], weights: Path) -> None:
        """With PyTorch's predictions as the labels, accuracy is agreement."""
        model = torchvision.models.resnet50().eval()
        model.load_state_dict(load_file(weights))
        normalise = transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
        images = normalise(torch.from_numpy(pillow_pixels(files)).permute(0, 3, 1, 2) / 255)
        with torch.no_grad():
            labels = torch.cat([model(batch).argmax(1) for batch in images.split(10)]).tolist()
        out = self._scratch / "run"
        flags = "--network resnet50 --num-classes 1000 --num-epochs 0 --batch-size 10"
        paths = ["--init-from", weights, "--data-val", self._pack(files, labels), "--out", out]
        run(self._build / "bin/paceline-worker", *flags.split(), *map(str, paths))
        summary = json.loads((out / "summary.json").read_text())
        self._conclude(
            summary["val_samples"] == len(files) and summary["val_accuracy"] >= LEAST_AGREEMENT,
            f"ResNet-50 agrees with PyTorch on {summary['val_accuracy'] * len(files):.0f} of "
            f"{len(files)} images, in {len(set(labels))} classes",
        )

    def mxnet(self, files: Sequence[Path]) -> None:
        python = ROOT / ".peers/mxnet/bin/python"
        if not python.exists():
            print("SKIPPED  MXNet is not installed")
            return
        script = Path(__file__).with_name("mxnet_records.py")
        # The packer stores the others anew.
        files = [file for file in files if is_stored_upright(file)]
        ours = self._pack(files, range(len(files)))
        read = json.loads(run(python, script, "read", ours, *files))
        self._conclude(
            read == {"equal": len(files), "decoded": len(files)},
            f"of {len(files)} packed records MXNet finds {read['equal']} unchanged by key, and "
            f"ImageRecordIter decodes {read['decoded']}",
        )
        theirs = self._scratch / "mxnet.rec"
        run(python, script, "write", theirs, *files)
        loaded = self._load(theirs)
        self._conclude(
            loaded.tobytes() == self._load(ours).tobytes(),
            f"{len(loaded)} records that MXNet wrote give the same labels and pixels",
        )
        others = self._generated
        read = json.loads(
            run(python, script, "read", self._pack(others, range(len(others))), *others)
        )
        self._conclude(
            read["decoded"] == len(others),
            f"MXNet decodes {read['decoded']} of {len(others)} packed files of every format",
        )


def main() -> int:
    parser = argparse.ArgumentParser(prog="./run parity loader", description=__doc__)
    parser.add_argument("--images", type=Path, required=True, help="JPEGs in it, at any depth")
    parser.add_argument("--weights", type=Path, help="ResNet-50's, as safetensors")
    parser.add_argument("--build", type=Path, default=ROOT / "build", help="build folder")
    arguments = parser.parse_args()
    found = sorted(path.resolve() for path in arguments.images.glob("**/[!.]*.[jJ][pP]*[gG]"))
    if not found:
        parser.error(f"{arguments.images} holds no JPEG files")
    files = found[:: max(len(found) // MOST_IMAGES, 1)][:MOST_IMAGES]
    weights = arguments.weights or Path(
        hf_hub_download("timm/resnet50.a1_in1k", "model.safetensors")
    )

    with tempfile.TemporaryDirectory() as folder:
        checks = Checks(arguments.build, Path(folder))
        checks.photographs(files)
        checks.formats(files[0])
        checks.predictions(files, weights)
        checks.mxnet(files)
    return 1 if checks.failed else 0


if __name__ == "__main__":
    sys.exit(main())
