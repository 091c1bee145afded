#!/usr/bin/env python3
"""Passes .params files between Paceline and the real MXNet, which must give the same answers.

With --write-fixtures it writes the files that tests/worker/train/weights/params_file_test.cpp
reads instead.
"""

import argparse
import gzip
import json
import struct
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import mxnet
import numpy

ROOT = Path(__file__).resolve().parents[2]
FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")
SAMPLES = 1000
MOST_DIFFERENCE = 1e-4  # in the mean cross-entropy
MATRIX = [[0, 0, 0], [1.5, 0, -2], [0, 0, 0], [0, 0.25, 3]]


def old_version(start: bytes) -> bytes:
    """A file of one array as MXNet wrote it before 0.12, which today's MXNet only reads."""
    name = b"arg:matrix"
    values = numpy.array(MATRIX, "<f4").tobytes()
    array = start + struct.pack("<iii", 2, 1, 0) + values
    return bytes(struct.pack("<QQQ", 0x112, 0, 1) + array + struct.pack("<QQ", 1, len(name)) + name)


def floats_in(path: Path) -> list[Any]:
    return [array for name, array in mxnet.nd.load(str(path)).items() if name != "int32"]


def write_fixtures(folder: Path) -> None:
    matrix = mxnet.nd.array(MATRIX)
    arrays = {
        "arg:matrix": matrix,
        "float16": matrix.astype("float16"),
        "float64": matrix.astype("float64"),
        "int32": matrix.astype("int32"),
        "row_sparse": matrix.tostype("row_sparse"),
        "csr": matrix.tostype("csr"),
    }
    # MXNet writes a sparse array's size without waiting for it to be computed.
    mxnet.nd.waitall()
    mxnet.nd.save(str(folder / "version2.params"), arrays)
    with mxnet.np_shape():
        scalar = mxnet.nd.full((), 7)
        mxnet.nd.save(str(folder / "version3.params"), {"scalar": scalar, "arg:matrix": matrix})
    starts = struct.pack("<III", 2, 4, 3), struct.pack("<Iiqq", 0xF993FAC8, 2, 4, 3)
    for version, start in enumerate(starts):
        (folder / f"version{version}.params").write_bytes(old_version(start))
    for path in (folder / f"version{version}.params" for version in range(3)):
        if any(array.asnumpy().tolist() != MATRIX for array in floats_in(path)):
            sys.exit(f"error: MXNet reads other values from {path}")


def lenet() -> Any:
    sym = mxnet.sym
    x = sym.Variable("data")
    for index, channels in enumerate((20, 50)):
        x = sym.Convolution(x, kernel=(5, 5), num_filter=channels, name=f"convolution{index}")
        x = sym.Pooling(sym.tanh(x), pool_type="max", kernel=(2, 2), stride=(2, 2))
    x = sym.tanh(sym.FullyConnected(x, num_hidden=500, name="fullyconnected0"))
    x = sym.FullyConnected(x, num_hidden=10, name="fullyconnected1")
    return sym.SoftmaxOutput(x, name="softmax")


def resnet8() -> Any:
    sym = mxnet.sym

    def activate(x: Any, name: str) -> Any:
        return sym.relu(sym.BatchNorm(x, fix_gamma=False, eps=2e-5, name=name))

    def convolve(x: Any, name: str, width: int, size: int, stride: int) -> Any:
        window = {"kernel": (size,) * 2, "stride": (stride,) * 2, "pad": (size // 2,) * 2}
        return sym.Convolution(x, num_filter=width, no_bias=True, name=name, **window)

    x = sym.BatchNorm(sym.Variable("data"), fix_gamma=True, eps=2e-5, name="bn_data")
    x = convolve(x, "conv0", 16, 3, 1)
    for stage, (width, stride) in enumerate(((16, 1), (32, 2), (64, 2)), 1):
        unit = f"stage{stage}_unit1_"
        activated = activate(x, unit + "bn1")
        x = activate(convolve(activated, unit + "conv1", width, 3, stride), unit + "bn2")
        x = convolve(x, unit + "conv2", width, 3, 1)
        x = x + convolve(activated, unit + "sc", width, 1, stride)
    x = sym.Pooling(activate(x, "bn1"), global_pool=True, pool_type="avg", kernel=(7, 7))
    return sym.SoftmaxOutput(sym.FullyConnected(x, num_hidden=10, name="fc1"), name="softmax")


class Trial:
    def __init__(self, build: Path, scratch: Path) -> None:
        self._worker = build / "bin/paceline-worker"
        self._scratch = scratch
        self._data = scratch / "some-images-idx3-ubyte"
        pixels = gzip.decompress((FASHION_MNIST / "t10k-images-idx3-ubyte.gz").read_bytes())
        labels = gzip.decompress((FASHION_MNIST / "t10k-labels-idx1-ubyte.gz").read_bytes())
        pixels, labels = pixels[16 : 16 + SAMPLES * 784], labels[8 : 8 + SAMPLES]
        self._data.write_bytes(struct.pack(">IIII", 0x803, SAMPLES, 28, 28) + pixels)
        labels_file = scratch / "some-labels-idx1-ubyte"
        labels_file.write_bytes(struct.pack(">II", 0x801, SAMPLES) + labels)
        self._pixels = numpy.frombuffer(pixels, "u1").reshape(SAMPLES, 1, 28, 28)
        self._labels = numpy.frombuffer(labels, "u1")

    def _paceline(self, prefix: str, flags: str) -> tuple[float, Any]:
        """The validation loss, and the batches as that run prepares them."""
        out = Path(tempfile.mkdtemp(dir=self._scratch))
        files = ["--data-train", self._data, "--data-val", self._data, "--out", out]
        words = [self._worker, *files, "--model-prefix", prefix, *flags.split()]
        done = subprocess.run([str(word) for word in words], capture_output=True, text=True)
        if done.returncode != 0:
            sys.exit(f"error: paceline-worker failed:\n{done.stderr}")
        preparing = json.loads((out / "model.json").read_text())["preprocessing"]
        images = (self._pixels - preparing["mean"][0]) / preparing["std"][0]
        batches = mxnet.io.NDArrayIter(images.astype("f4"), self._labels, batch_size=50)
        return json.loads((out / "summary.json").read_text())["val_loss"], batches

    def run(self, flags: str, network: Callable[[], Any]) -> bool:
        prefix = str(self._scratch / network.__name__)
        ours, batches = self._paceline(prefix, f"{flags} --num-epochs 1 --batch-size 20 --lr 0.02")
        module = mxnet.mod.Module(network())
        module.bind(batches.provide_data, batches.provide_label)
        module.load_params(f"{prefix}-0001.params")
        theirs = module.score(batches, "ce")[0][1]
        print(f"{flags}: Paceline's file has loss {ours:.6f} here and {theirs:.6f} in MXNet")

        batches.reset()
        module.fit(batches, num_epoch=1)
        module.save_checkpoint(prefix, 2)
        # At a rate of zero only the running statistics move, so MXNet scores the result too.
        before = module.get_params()[0]
        before = {name: values.asnumpy() for name, values in before.items()}
        ours_again, _ = self._paceline(prefix, f"{flags} --load-epoch 2 --num-epochs 3 --lr 0")
        module.load_params(f"{prefix}-0003.params")
        after = module.get_params()[0]
        kept = all(numpy.array_equal(before[name], after[name].asnumpy()) for name in after)
        theirs_again = module.score(batches, "ce")[0][1]
        print(
            f"{flags}: MXNet's weights come back {'unchanged' if kept else 'CHANGED'}, "
            f"with loss {ours_again:.6f} here and {theirs_again:.6f} in MXNet"
        )
        worst = max(abs(ours - theirs), abs(ours_again - theirs_again))
        return bool(kept and worst < MOST_DIFFERENCE)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, default=ROOT / "build")
    parser.add_argument("--write-fixtures", type=Path, metavar="FOLDER")
    options = parser.parse_args()
    if options.write_fixtures:
        write_fixtures(options.write_fixtures)
        return
    with tempfile.TemporaryDirectory() as scratch:
        trial = Trial(options.build, Path(scratch))
        passed = [
            trial.run("--network lenet", lenet),
            trial.run("--network resnet --num-layers 8", resnet8),
        ]
    sys.exit(0 if all(passed) else "error: Paceline and MXNet disagree")


if __name__ == "__main__":
    main()
