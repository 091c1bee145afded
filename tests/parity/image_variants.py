"""One picture as files of each format, in the usual variants and in every orientation.

Pillow writes those that it can, and the functions here write the others.
"""

import io
import itertools
import struct
import zlib
from collections.abc import Iterator
from typing import Any

import numpy
from PIL import Image, ImageOps, PngImagePlugin

ORIENTATION = 0x0112
# What a camera does to an upright picture before it stores it under each number.
STORED_AS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_90,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_270,
}

Files = Iterator[tuple[str, bytes]]


def picture(width: int, height: int) -> Image.Image:
    """Waves that differ in each channel and look like none of their mirror images."""
    y, x = numpy.mgrid[:height, :width] / max(width, height)
    waves = [numpy.sin((5 + c) * x * x + (7 - 3 * c) * y + c) for c in range(3)]
    return Image.fromarray((128 + 120 * numpy.stack(waves, axis=2)).astype("u1"))


def as_pillow_reads(file: bytes) -> Image.Image:
    """Upright and RGB. Pillow's own conversion would clip 16-bit grey at 255."""
    image: Any = ImageOps.exif_transpose(Image.open(io.BytesIO(file)))
    if image.mode.startswith("I"):
        image = Image.fromarray((numpy.array(image) / 257).round().astype("u1"))
    return image.convert("RGB")  # type: ignore[no-any-return]


def saved(image: Image.Image, kind: str, **options: Any) -> bytes:
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def with_alpha(image: Image.Image) -> Image.Image:
    clear = image.copy()
    clear.putalpha(Image.linear_gradient("L").resize(image.size).point(lambda v: 128 + v // 2))
    return clear


def sixteen_bits(image: Image.Image) -> Any:
    """Its two bytes differ, so that their order matters."""
    return (numpy.array(image).astype("u2") * 257) ^ 0x3F


def png_chunk(kind: bytes, data: bytes) -> bytes:
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def tiff(
    pixels: Any,
    photometric: int,
    *,
    tile: int = 0,
    planes: bool = False,
    order: str = "<",
    tags: dict[int, list[int]] | None = None,
) -> bytes:
    """Deflated, in tiles of that side or in strips of five rows."""
    pixels = numpy.atleast_3d(pixels)
    height, width, samples = pixels.shape
    across, down = (tile, tile) if tile else (width, 5)
    stored = pixels.astype(pixels.dtype.newbyteorder(order))
    if tile:
        stored = numpy.pad(stored, ((0, -height % tile), (0, -width % tile), (0, 0)))
    blocks = [
        zlib.compress(plane[y : y + down, x : x + across].tobytes())
        for plane in (numpy.split(stored, samples, axis=2) if planes else [stored])
        for y in range(0, height, down)
        for x in range(0, width, across)
    ]
    sizes = [len(block) for block in blocks]
    offsets = list(itertools.accumulate([8, *sizes[:-1]]))
    fields = {256: [width], 257: [height], 258: [8 * pixels.itemsize] * samples, 259: [8]}
    fields |= {262: [photometric], 277: [samples], 284: [2 if planes else 1]}
    if tile:
        fields |= {322: [tile], 323: [tile], 324: offsets, 325: sizes}
    else:
        fields |= {273: offsets, 278: [down], 279: sizes}
    data, entries = b"".join(blocks), []
    for tag, values in sorted((fields | (tags or {})).items()):
        value = struct.pack(f"{order}{len(values)}I", *values)
        if len(values) > 1:
            data, value = data + value, struct.pack(order + "I", 8 + len(data))
        entries.append(struct.pack(order + "HHI", tag, 4, len(values)) + value)
    start = (b"II" if order == "<" else b"MM") + struct.pack(order + "HI", 42, 8 + len(data))
    return start + data + struct.pack(order + "H", len(entries)) + b"".join(entries) + bytes(4)


def bmp(
    size: tuple[int, int], bits: int, compression: int, tables: bytes, data: bytes, header: int = 40
) -> bytes:
    """`tables` is a palette or masks. A longer header holds the masks."""
    if header == 12:
        info = struct.pack("<I4H", header, *size, 1, bits) + tables
    else:
        info = struct.pack("<IiiHHI20x", header, *size, 1, bits, compression) + tables
    start = 14 + max(len(info), header)
    return (
        struct.pack("<2sI4xI", b"BM", start + len(data), start) + info.ljust(header, b"\0") + data
    )


def bmp_rows(rows: Any) -> bytes:
    return b"".join(row.tobytes() + bytes(-row.nbytes % 4) for row in rows[::-1])


def nibbles(indexes: Any) -> Any:
    even = numpy.pad(indexes, [(0, 0)] * (indexes.ndim - 1) + [(0, indexes.shape[-1] % 2)])
    return even[..., ::2] << 4 | even[..., 1::2]


def bmp_runs(indexes: Any, bits: int) -> bytes:
    """Each row has six pixels one by one, a move over the next two, and then runs."""
    data = b""
    for row in indexes[::-1]:
        data += b"\0\6" + (row[:6].tobytes() if bits == 8 else nibbles(row[:6]).tobytes() + b"\0")
        data += b"\0\2\2\0"
        for index, run in itertools.groupby(row[8:].tolist()):
            code = index if bits == 8 else index << 4 | 15 - index
            count = len(list(run))
            data += b"".join(bytes([min(left, 255), code]) for left in range(count, 0, -255))
        data += b"\0\0"
    return data + b"\0\1"


def jpeg_files(image: Image.Image) -> Files:
    yield "plain", saved(image, "JPEG")
    yield "grey", saved(image.convert("L"), "JPEG")
    yield "cmyk", saved(image.convert("CMYK"), "JPEG")
    yield "progressive", saved(image, "JPEG", progressive=True)
    yield "narrow", saved(image, "JPEG", subsampling="4:2:2")
    yield "two-pictures", saved(image, "MPO", save_all=True, append_images=[image.rotate(180)])


def png_files(image: Image.Image) -> Files:
    for mode in ("1", "L", "P", "RGB"):
        yield mode, saved(image.convert(mode), "PNG")
    yield "LA", saved(with_alpha(image.convert("L")), "PNG")
    yield "RGBA", saved(with_alpha(image), "PNG")
    yield "clear-index", saved(image.quantize(16), "PNG", transparency=3)
    yield "grey-16", saved(Image.fromarray(sixteen_bits(image.convert("L"))), "PNG")
    yield "animated", saved(image, "PNG", save_all=True, append_images=[image.rotate(180)])


def webp_files(image: Image.Image) -> Files:
    for name, lossless in (("lossy", False), ("lossless", True)):
        yield name, saved(image, "WEBP", lossless=lossless)
        yield f"{name}-alpha", saved(with_alpha(image), "WEBP", lossless=lossless)
        frames = {"save_all": True, "append_images": [image.rotate(180)]}
        yield f"{name}-animated", saved(image, "WEBP", lossless=lossless, **frames)
    framed = Image.new("RGBA", image.size)
    framed.paste(image.crop((0, 0, image.width - 6, image.height - 5)), (4, 2))
    yield "small-frame", saved(framed, "WEBP", save_all=True, append_images=[image], lossless=True)


def gif_files(image: Image.Image) -> Files:
    yield "interlaced", saved(image, "GIF", interlace=True)
    yield "plain", saved(image.quantize(4), "GIF", interlace=False)
    yield "grey", saved(image.convert("L"), "GIF")
    yield "clear-index", saved(image.quantize(16), "GIF", transparency=3, comment="a comment")
    yield "own-palette", saved(image, "GIF", include_color_table=True)
    yield "animated", saved(image, "GIF", save_all=True, append_images=[image.rotate(180)], loop=0)
    small = saved(image.crop((0, 0, image.width - 6, image.height - 5)).quantize(4), "GIF")
    small = small.replace(b",\0\0\0\0", b",\3\0\2\0", 1)
    yield "small-frame", small[:6] + struct.pack("<HH", *image.size) + small[10:]


def bmp_files(image: Image.Image) -> Files:
    for mode in ("1", "L", "P", "RGB"):
        yield mode, saved(image.convert(mode), "BMP")
    yield "RGBA", saved(with_alpha(image), "BMP")
    size, rgb = image.size, numpy.array(image)
    yield "top-down", bmp((size[0], -size[1]), 24, 0, b"", bmp_rows(rgb[::-1, :, ::-1]))
    few = image.quantize(16)
    indexes = numpy.array(few)
    colours = numpy.array(few.getpalette(), "u1").reshape(-1, 3)[:16, ::-1]
    palette = numpy.pad(colours, ((0, 0), (0, 1))).tobytes()
    yield "4-bit", bmp(size, 4, 0, palette, bmp_rows(nibbles(indexes)))
    yield "os2", bmp(size, 4, 0, colours.tobytes(), bmp_rows(nibbles(indexes)), header=12)
    yield "runs-4", bmp(size, 4, 2, palette, bmp_runs(indexes, 4))
    yield "runs-8", bmp(size, 8, 1, palette.ljust(1024, b"\0"), bmp_runs(indexes, 8))
    r, g, b = rgb.astype("<u2").transpose(2, 0, 1)
    yield "555", bmp(size, 16, 0, b"", bmp_rows(r >> 3 << 10 | g >> 3 << 5 | b >> 3))
    masks = struct.pack("<3I", 0xF800, 0x7E0, 0x1F)
    yield "565", bmp(size, 16, 3, masks, bmp_rows(r >> 3 << 11 | g >> 2 << 5 | b >> 3))
    masks = struct.pack("<4I", 0xFF, 0xFF00, 0xFF0000, 0xFF000000)
    yield "masks", bmp(size, 32, 3, masks, bmp_rows(numpy.array(with_alpha(image))), header=124)


def tiff_files(image: Image.Image) -> Files:
    for mode in ("1", "L", "P", "RGB", "CMYK"):
        yield mode, saved(image.convert(mode), "TIFF")
    yield "LA", saved(with_alpha(image.convert("L")), "TIFF")
    yield "RGBA", saved(with_alpha(image), "TIFF")
    for scheme in ("tiff_lzw", "tiff_adobe_deflate", "packbits", "jpeg"):
        yield scheme, saved(image, "TIFF", compression=scheme)
    yield "ycbcr", saved(image.convert("YCbCr"), "TIFF", compression="jpeg")
    yield "fax", saved(image.convert("1"), "TIFF", compression="group4")
    yield "big", saved(image, "TIFF", big_tiff=True)
    yield "pages", saved(image, "TIFF", save_all=True, append_images=[image.rotate(180)])
    rgb, grey = numpy.array(image), image.convert("L")
    yield "white-is-zero", tiff(numpy.array(grey), 0)
    yield "tiled", tiff(rgb, 2, tile=16)
    yield "planes", tiff(rgb, 2, planes=True)
    yield "tiled-planes", tiff(rgb, 2, tile=16, planes=True)
    yield "tiled-cmyk", tiff(numpy.array(image.convert("CMYK")), 5, tile=16)
    yield "tiled-grey-16", tiff(sixteen_bits(grey), 1, tile=16)
    yield "big-endian-16", tiff(sixteen_bits(image), 2, order=">")
    yield "multiplied", tiff(numpy.array(with_alpha(image).convert("RGBa")), 2, tags={338: [1]})
    yield "fourth-band", tiff(numpy.array(with_alpha(image)), 2, tags={338: [0]})


def pnm_files(image: Image.Image) -> Files:
    size = b"%d %d" % image.size
    for kind, mode in ((1, "1"), (2, "L"), (3, "RGB")):
        yield mode, saved(image.convert(mode), "PPM")
        values = numpy.array(image.convert(mode)).astype(int).ravel().tolist()
        text = (b"" if mode == "1" else b" ").join(b"%d" % value for value in values)
        most = b"" if mode == "1" else b"255\r\n"
        yield f"{mode}-text", b"P%d\r\n# a comment\r\n%s\r\n%s%s" % (kind, size, most, text)
    wide = sixteen_bits(image)
    yield "rgb-16", b"P6 %s 65535\n" % size + wide.astype(">u2").tobytes()
    yield "grey-12", b"P5 %s 4095\n" % size + (wide[..., 0] >> 4).astype(">u2").tobytes()
    yield "grey-4", b"P5 %s 15\n" % size + (wide[..., 0] >> 12).astype("u1").tobytes()


def turned_files(image: Image.Image, number: int) -> Files:
    """Each shows `image` once it is turned as `number` says."""
    stored = image.transpose(STORED_AS[number]) if number in STORED_AS else image
    exif = Image.Exif()
    exif[ORIENTATION] = number
    for kind in ("JPEG", "PNG", "WEBP"):
        yield kind, saved(stored, kind, exif=exif)
    lzw = {"compression": "tiff_lzw"}
    yield "TIFF", saved(stored, "TIFF", exif=exif, **lzw)
    yield "TIFF-palette", saved(stored.convert("P"), "TIFF", exif=exif, **lzw)
    little = struct.pack("<6s2sHIHHHIII", b"Exif", b"II", 42, 8, 1, ORIENTATION, 4, 1, number, 0)
    yield "JPEG-little-endian", saved(stored, "JPEG", exif=little)

    xmp = f'<rdf:Description tiff:Orientation="{number}"/>'
    yield "JPEG-xmp", saved(stored, "JPEG", xmp=xmp.encode())
    yield "JPEG-stale-xmp", saved(stored, "JPEG", exif=exif, xmp=b'tiff:Orientation="3"')
    yield "WEBP-xmp", saved(stored, "WEBP", xmp=b"<tiff:Orientation>%d<" % number)
    yield "TIFF-xmp", saved(stored, "TIFF", tiffinfo={700: xmp.encode()}, **lzw)
    for name, packed in (("plain", False), ("packed", True)):
        text = PngImagePlugin.PngInfo()
        text.add_itxt("XML:com.adobe.xmp", xmp, zip=packed)
        yield f"PNG-xmp-{name}", saved(stored, "PNG", pnginfo=text)
        text = PngImagePlugin.PngInfo()
        lines = f"\nexif\n{len(little):8}\n{little[:9].hex()}\n{little[9:].hex()}\n"
        text.add_text("Raw profile type exif", lines, zip=packed)
        yield f"PNG-profile-{name}", saved(stored, "PNG", pnginfo=text)
    png = saved(stored, "PNG")
    yield "PNG-at-the-end", png[:-12] + png_chunk(b"eXIf", little[6:]) + png[-12:]


def variants(image: Image.Image) -> dict[str, dict[str, bytes]]:
    """Files by name, in a group for each format and for each orientation."""
    formats = {
        "JPEG": jpeg_files,
        "PNG": png_files,
        "WebP": webp_files,
        "GIF": gif_files,
        "BMP": bmp_files,
        "TIFF": tiff_files,
        "PNM": pnm_files,
    }
    groups = {name: dict(files(image)) for name, files in formats.items()}
    return groups | {f"orientation-{n}": dict(turned_files(image, n)) for n in range(1, 9)}
