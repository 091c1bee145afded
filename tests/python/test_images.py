"""The loader's and the packer's pixels beside Pillow's, for every format and orientation."""

import io
import re
import shutil
import struct
import subprocess
import sys

import numpy
import pytest
from PIL import Image

from conftest import PROGRAMS, ROOT

sys.path += [str(ROOT / "examples"), str(ROOT / "tests/parity")]

import predict
from image_variants import as_pillow_reads, picture, saved, tiff, variants

# No side is a whole number of bytes, blocks or tiles.
WIDTH, HEIGHT = 45, 27
PICTURE = picture(WIDTH, HEIGHT)
GROUPS = variants(PICTURE)
GREY = numpy.array(PICTURE.convert("L"))


def run(*words):
    return subprocess.run([str(word) for word in words], capture_output=True, text=True)


def class_folder(tmp_path, files):
    (tmp_path / "data/class").mkdir(parents=True)
    for number, file in enumerate(files):
        (tmp_path / f"data/class/{number:03}.jpg").write_bytes(file)
    return tmp_path / "data"


def probe(data):
    return run(PROGRAMS.parent / "tests/bin/pixels_probe", data, f"{data}.out", WIDTH, HEIGHT)


def load(data):
    done = probe(data)
    assert (done.returncode, done.stderr) == (0, "")
    sample = [("label", "<i4"), ("pixels", "u1", (HEIGHT, WIDTH, 3))]
    return numpy.fromfile(f"{data}.out", sample)["pixels"].astype(int)


@pytest.mark.parametrize("group", GROUPS)
def test_every_variant_gives_pillows_pixels(tmp_path, group):
    files = GROUPS[group]
    loaded = load(class_folder(tmp_path, files.values()))
    for (name, file), ours in zip(files.items(), loaded, strict=True):
        difference = numpy.abs(ours - as_pillow_reads(file))
        assert difference.mean() < 1 and difference.max() <= 2, name
        if group.startswith("orientation"):
            assert numpy.abs(ours - PICTURE).mean() < 16, name


def test_packed_images_are_upright_jpegs_or_pngs_with_the_same_pixels(tmp_path):
    files = {f"{g}/{name}": file for g in GROUPS for name, file in GROUPS[g].items()}
    data, records = class_folder(tmp_path, files.values()), tmp_path / "a.rec"
    assert run(PROGRAMS / "paceline-pack", data, records, "--no-shuffle").returncode == 0
    offsets = [int(line.split()[1]) for line in (tmp_path / "a.idx").read_text().splitlines()]
    stored = records.read_bytes()
    for name, offset, before, after in zip(files, offsets, load(data), load(records), strict=True):
        (length,) = struct.unpack_from("<I", stored, offset + 4)
        file = stored[offset + 32 : offset + 8 + length]
        image = Image.open(io.BytesIO(file))
        # A reader that ignores EXIF and one that applies it see the same.
        assert image.size == (WIDTH, HEIGHT) and image.getexif().get(0x0112, 1) == 1, name
        if name.startswith(("JPEG", "PNG", "orientation-1/JPEG", "orientation-1/PNG")):
            assert file == files[name], name
        elif any(word in name for word in ("JPEG", "WEBP", "lossy", "jpeg", "ycbcr")):
            assert image.format == "JPEG" and numpy.abs(after - before).mean() < 6, name
        else:
            assert image.format == "PNG" and (after == before).all(), name


@pytest.mark.parametrize(("ink", "paper"), [(0, 255), (255, 0)])
def test_a_drawing_on_a_clear_canvas_is_not_blank(tmp_path, ink, paper):
    strokes = GREY > 128
    drawing = Image.new("RGB", PICTURE.size, (ink,) * 3)
    drawing.putalpha(Image.fromarray(strokes))
    indexed = Image.fromarray(strokes.astype("u1"))
    indexed.putpalette([ink] * 6)
    files = [saved(drawing, kind, lossless=True, exact=True) for kind in ("PNG", "WEBP", "TIFF")]
    files += [saved(drawing.convert("LA"), "PNG")]
    files += [saved(indexed, kind, transparency=0, optimize=False) for kind in ("PNG", "GIF")]
    loaded = load(class_folder(tmp_path, files))
    assert len(loaded) == 6 and (loaded == numpy.where(strokes, ink, paper)[..., None]).all()
    for path, pixels in zip(sorted(tmp_path.glob("data/class/*")), loaded, strict=True):
        assert (pixels == predict.open_image(path)).all()


def test_a_flat_colour_loses_its_alpha_as_in_pillow(tmp_path):
    red = Image.new("RGB", PICTURE.size, "red")
    red.putalpha(Image.fromarray(GREY))
    (loaded,) = load(class_folder(tmp_path, [saved(red, "PNG")]))
    assert (loaded == (255, 0, 0)).all()
    assert (loaded == predict.open_image(tmp_path / "data/class/000.jpg")).all()


def test_the_packer_does_not_turn_12_bit_images_nearly_black(tmp_path):
    data = class_folder(tmp_path, [saved(Image.fromarray(GREY.astype("u2") << 4), "TIFF")])
    done = run(PROGRAMS / "paceline-pack", data, tmp_path / "a.rec")
    assert done.returncode != 0 and "nearly black" in done.stderr


def test_the_example_for_prediction_scales_16_bits_as_the_loader_does(tmp_path):
    (loaded,) = load(class_folder(tmp_path, [GROUPS["PNG"]["grey-16"]]))
    assert (loaded == predict.open_image(tmp_path / "data/class/000.jpg")).all()


def test_tiffs_decode_with_the_stand_in_for_libjbig_that_packages_carry(tmp_path, monkeypatch):
    linked = run("ldd", PROGRAMS / "paceline-pack").stdout
    if "libjbig" not in linked:
        pytest.skip("this libtiff has no JBIG")
    for path in re.findall(r"lib(?:jbig|tiff)\S+ => (\S+)", linked):
        shutil.copy(path, tmp_path)
    assert run(ROOT / "scripts/without_jbig.sh", tmp_path).returncode == 0
    (stand_in,) = tmp_path.glob("libjbig*")
    assert b"JBIG" not in stand_in.read_bytes()
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
    assert str(stand_in) in run("ldd", PROGRAMS / "paceline-pack").stdout
    assert (load(class_folder(tmp_path, [GROUPS["TIFF"]["tiled"]])) == PICTURE).all()


JPEG = saved(PICTURE, "JPEG")
REFUSED = {
    "HEIF images are not decoded; convert it with `heif-convert": b"\0\0\0\x18ftypheic" + bytes(9),
    "JPEG 2000 images are not decoded": b"\0\0\0\x0cjP  \r\n\x87\n",
    "camera raw images are not": tiff(GREY, 1, tags={254: [1], 330: [8]}),
    "a JPEG of other than 8 bits": JPEG.replace(b"\xff\xc0\0\x11\x08", b"\xff\xc1\0\x11\x0c"),
    "floating-point numbers": saved(PICTURE.convert("F"), "TIFF"),
    "a TIFF with 13 bands": tiff(numpy.dstack([GREY] * 13), 1),
    "compression scheme 34661": tiff(GREY, 1, tags={259: [34661]}),
    "20000x20000 is beyond the limit": b"P5 20000 20000 255\n",
    "has tiles or strips of 32768x32768": tiff(GREY, 1, tile=16, tags={322: [32768], 323: [32768]}),
}


@pytest.mark.parametrize("reason", REFUSED)
def test_an_image_that_is_not_decoded_is_called_what_it_is(tmp_path, reason):
    done = probe(class_folder(tmp_path, [REFUSED[reason]]))
    assert done.returncode != 0 and reason in done.stderr
