"""Each layout of a data set, as other programs write it, beside class folders of its images."""

import gzip
import io
import json
import struct
import subprocess
import tarfile

import numpy
import pytest
from PIL import Image

from conftest import PROGRAMS

CLASSES, EACH = 3, 4
LABELS = [label for label in range(CLASSES) for _ in range(EACH)]
PIXELS = numpy.random.default_rng(1).integers(0, 256, (len(LABELS), 32, 32, 3), "u1")


def encoded(number, kind="png"):
    file = io.BytesIO()
    Image.fromarray(PIXELS[number]).save(file, kind, lossless=True)
    return file.getvalue()


def put(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)


def finished(*words):
    return subprocess.run([str(word) for word in words], capture_output=True, text=True)


def require_quiet(done):
    assert done.returncode == 0 and "warning" not in done.stdout + done.stderr, done


def run(*words):
    require_quiet(finished(*words))


def members(numbers, folder):
    for i in numbers:
        key, kind = f"{folder}/{i:03}", ("png", "webp")[i % 2]
        yield f"{key}.{kind}", encoded(i, kind)
        if i % 3:
            yield f"{key}.cls", b"%d" % LABELS[i]
        else:
            yield f"{key}.json", json.dumps({"width": 32, "label": LABELS[i]}).encode()


def python_tar(form, ending="tar"):
    def write(data):
        data.mkdir()
        for shard in range(2):
            mode = "w:gz" if ending == "tar.gz" else "w"
            with tarfile.open(data / f"train-{shard:04}.{ending}", mode, format=form) as archive:
                for name, content in members(range(6 * shard, 6 * shard + 6), "é" * 60):
                    member = tarfile.TarInfo(name)
                    member.size, member.mtime = len(content), 1.5
                    archive.addfile(member, io.BytesIO(content))
        return f"{data}/train-{{0000..0001}}.{ending}"

    return write


def gnu_tar(form):
    def write(data):
        for name, content in members(range(len(LABELS)), "long" * 30):
            put(data.parent / "loose" / name, content)
        data.mkdir()
        tar = ["tar", f"--format={form}", "--sort=name", "-cf", data / "train.tar"]
        run(*tar, "-C", data.parent / "loose", ".")
        return data

    return write


def with_checksum(content):
    crc = 0xFFFFFFFF
    for byte in content:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ 0x82F63B78 * (crc & 1)
    crc ^= 0xFFFFFFFF
    return content + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def field(number, content):
    size = len(content)  # below 16,384, so its varint has two bytes
    return bytes([number * 8 + 2, size & 127 | 128, size >> 7]) + content


def gzip_tfrecord(data):
    records = []
    for i, label in enumerate(LABELS):
        lists = {
            b"image": field(1, field(1, encoded(i))),
            b"label": field(3, field(1, bytes([label]))),
        }
        example = field(1, b"".join(field(1, field(1, k) + field(2, v)) for k, v in lists.items()))
        records.append(with_checksum(struct.pack("<Q", len(example))) + with_checksum(example))
    put(data / "train-00000-of-00002", gzip.compress(b"".join(records[:5])))
    put(data / "train-00001-of-00002.gz", gzip.compress(b"".join(records[5:])))
    return data


def cifar_rows(coarse):
    planes = PIXELS.transpose(0, 3, 1, 2)
    return [coarse + bytes([label]) + planes[i].tobytes() for i, label in enumerate(LABELS)]


def cifar10(data):
    put(data / "data_batch_1.bin", b"".join(cifar_rows(b"")[:6]))
    put(data / "data_batch_2.bin", b"".join(cifar_rows(b"")[6:]))
    put(data / "batches.meta.txt", b"a\nb\nc\n\n")
    return data


def cifar100(data):
    put(data / "train.bin", b"".join(cifar_rows(b"\x13")))
    put(data / "fine_label_names.txt", b"a\nb\nc\n")
    return data


def put_records(path, rows):
    bodies = [struct.pack("<IfQQ2f", 2, 0, key, 0, *labels) + image for key, labels, image in rows]
    framed = [struct.pack("<II", 0xCED7230A, len(b)) + b + bytes(-len(b) % 4) for b in bodies]
    put(path, b"".join(framed))


def insightface(data):
    end = len(LABELS) + 1
    rows = [(i + 1, (label, 1), encoded(i)) for i, label in enumerate(LABELS)]
    rows.append((0, (end, end + CLASSES), b""))
    rows += [(end + c, (1 + c * EACH, 1 + c * EACH + EACH), b"") for c in range(CLASSES)]
    put_records(data / "train.rec", rows)
    put(data / "property", b"3,32,32\n")
    put(data / "lfw.bin", b"\x80\x02]q")
    return data


LAYOUTS = {
    "ustar": python_tar(tarfile.USTAR_FORMAT),
    "pax": python_tar(tarfile.PAX_FORMAT),
    "gnu-gzip": python_tar(tarfile.GNU_FORMAT, "tar.gz"),
    "gnu-tar": gnu_tar("gnu"),
    "gnu-tar-pax": gnu_tar("posix"),
    "gzip-tfrecord": gzip_tfrecord,
    "cifar-10": cifar10,
    "cifar-100": cifar100,
    "insightface": insightface,
}


def samples(data, folder):
    run(PROGRAMS.parent / "tests/bin/pixels_probe", data, folder / "samples", 32, 32)
    return numpy.fromfile(folder / "samples", [("label", "<i4"), ("pixels", "u1", (32, 32, 3))])


def attempt(data, folder, *more):
    flags = "--network mlp --image-shape 3,32,32 --resize 0 --batch-size 4 --num-epochs 1"
    worker = ["env", f"PACELINE_CACHE_DIR={folder}/cache", PROGRAMS / "paceline-worker"]
    places = ["--data-train", data, "--out", folder / "run", "--overwrite"]
    return finished(*worker, *flags.split(), "--compute-threads", 1, *places, *more)


def trained(data, folder):
    require_quiet(attempt(data, folder))
    file = (folder / "run/model.safetensors").read_bytes()
    return file[8 + struct.unpack_from("<Q", file)[0] :]


@pytest.fixture(scope="module")
def weights_from_folders(tmp_path_factory):
    folder = tmp_path_factory.mktemp("folders")
    for i, label in enumerate(LABELS):
        put(folder / "data" / "abc"[label] / f"{i:03}.png", encoded(i))
    return trained(folder / "data", folder)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout_gives_the_samples_and_the_weights_of_class_folders(
    tmp_path, weights_from_folders, layout
):
    data = LAYOUTS[layout](tmp_path / "data")
    run(PROGRAMS / "paceline-pack", data, tmp_path / "packed.rec", "--no-shuffle")
    for source in (data, tmp_path / "packed.rec"):
        found = samples(source, tmp_path)
        assert list(found["label"]) == LABELS and (found["pixels"] == PIXELS).all()
    assert trained(data, tmp_path) == weights_from_folders


def test_the_trainer_stops_at_a_cut_file_unless_told_and_then_counts_all_it_lacks(tmp_path):
    records = tmp_path / "a.rec"
    run(PROGRAMS / "paceline-pack", cifar10(tmp_path / "data"), records)
    eighth = int((tmp_path / "a.idx").read_text().splitlines()[7].split()[1])
    records.write_bytes(records.read_bytes()[: eighth + 100])
    done = attempt(records, tmp_path)
    assert done.returncode == 1 and "a.idx lists 5 records there" in done.stderr
    assert attempt(records, tmp_path, "--max-bad-samples", 4).returncode == 1
    assert attempt(records, tmp_path, "--max-bad-samples", 5).returncode == 0
    assert json.loads((tmp_path / "run/summary.json").read_text())["skipped_samples"] == 5


def test_the_trainer_takes_the_chosen_label_and_no_millions_of_classes(tmp_path):
    rows = [(i, (label, 5_000_000 * label), encoded(i)) for i, label in enumerate(LABELS)]
    put_records(tmp_path / "a.rec", rows)
    assert "has 2 labels" in attempt(tmp_path / "a.rec", tmp_path).stderr
    assert "10000001 classes" in attempt(tmp_path / "a.rec", tmp_path, "--label-index", 1).stderr
    assert attempt(tmp_path / "a.rec", tmp_path, "--label-index", 0).returncode == 0
