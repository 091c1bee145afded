#include "tests/worker/data/sample_files.h"

#include <png.h>
#include <zlib.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <fstream>
// Needs <cstdio>.
#include <jpeglib.h>

#include "common/base/error.h"

namespace paceline::test {
namespace {

constexpr std::uint32_t kRecordMagic = 0xCED7230A;

template <typename T>
void append(Bytes& bytes, T value) {
  bytes.resize(bytes.size() + sizeof(value));
  std::memcpy(&bytes[bytes.size() - sizeof(value)], &value, sizeof(value));
}

void append_part(Bytes& file, std::uint32_t kind, std::span<const std::uint8_t> data) {
  append(file, kRecordMagic);
  append(file, kind << 29 | static_cast<std::uint32_t>(data.size()));
  file.insert(file.end(), data.begin(), data.end());
  file.resize((file.size() + 3) / 4 * 4);
}

void append_record(Bytes& file, std::span<const std::uint8_t> payload) {
  std::size_t begin = 0;
  for (std::size_t at = 0; at + 4 <= payload.size(); at += 4) {
    if (std::memcmp(&payload[at], &kRecordMagic, 4) != 0) continue;
    append_part(file, begin == 0 ? 1 : 2, payload.subspan(begin, at - begin));
    begin = at + 4;
  }
  append_part(file, begin == 0 ? 0 : 3, payload.subspan(begin));
}

Bytes payload_of(const ImageRecord& record) {
  const bool listed = !record.more_labels.empty();
  Bytes payload;
  append(payload, static_cast<std::uint32_t>(listed ? record.more_labels.size() + 1 : 0));
  append(payload, listed ? 0.0F : record.label);
  append(payload, record.id);
  append(payload, std::uint64_t{0});
  if (listed) append(payload, record.label);
  for (const float label : record.more_labels) append(payload, label);
  payload.insert(payload.end(), record.image.begin(), record.image.end());
  return payload;
}

// Bit by bit, to be independent of the reader's.
void append_with_checksum(Bytes& file, const std::string& data) {
  std::uint32_t sum = ~0U;
  for (const char letter : data) {
    file.push_back(letter);
    sum ^= file.back();
    for (int bit = 0; bit < 8; ++bit) sum = sum >> 1 ^ (sum % 2 == 1 ? 0x82F63B78 : 0);
  }
  append(file, std::rotr(~sum, 15) + 0xA282EAD8);
}

std::string varint(std::uint64_t value) {
  std::string bytes;
  for (; value >= 0x80; value >>= 7) bytes += static_cast<char>(value | 0x80);
  return bytes + static_cast<char>(value);
}

std::string field(int number, const std::string& content) {
  return varint(8 * number + 2) + varint(content.size()) + content;
}

// An odd id puts the label first and leaves its list unpacked, as some writers do.
std::string example_of(const ImageRecord& record) {
  const auto feature = [](const char* key, int kind, const std::string& list) {
    return field(1, field(1, key) + field(2, field(kind, list)));
  };
  const bool odd = record.id % 2 == 1;
  std::string values;
  const auto add = [&](float value) {
    if (odd) values += '\x08';
    values += varint(static_cast<std::int64_t>(value));
  };
  add(record.label);
  std::ranges::for_each(record.more_labels, add);
  const std::string label = feature(record.label_key, 3, odd ? values : field(1, values));
  const std::string rest =
      feature("image/height", 3, field(1, varint(300))) +
      feature("image/encoded", 1, field(1, {record.image.begin(), record.image.end()})) +
      feature("image/object/bbox/xmin", 2, field(1, "abcd"));
  return field(1, odd ? label + rest : rest + label);
}

}  // namespace

Bytes read_bytes(const std::filesystem::path& path) {
  Bytes bytes(std::filesystem::file_size(path));
  std::ifstream(path, std::ios::binary)
      .read(reinterpret_cast<char*>(bytes.data()), static_cast<std::streamsize>(bytes.size()));
  return bytes;
}

void write_bytes(const std::filesystem::path& path, std::span<const std::uint8_t> bytes) {
  // Replacing a file by truncation would make some file systems flush it.
  std::filesystem::remove(path);
  std::filesystem::create_directories(path.parent_path());
  gzFile file = gzopen(path.c_str(), path.extension() == ".gz" ? "wb1" : "wbT");
  if (file == nullptr) fail_errno("cannot write {}", path.native());
  const std::size_t written = gzfwrite(bytes.data(), 1, bytes.size(), file);
  if (gzclose(file) != Z_OK || written != bytes.size()) fail("cannot write {}", path.native());
}

Bytes idx_bytes(std::uint8_t type, const std::vector<std::uint32_t>& sides,
                std::span<const std::uint8_t> elements) {
  Bytes bytes = {0, 0, type, static_cast<std::uint8_t>(sides.size())};
  for (const std::uint32_t side : sides) append(bytes, __builtin_bswap32(side));
  for (const std::uint8_t element : elements) bytes.push_back(element);
  return bytes;
}

std::filesystem::path write_idx(const std::filesystem::path& images_path, ImageShape shape,
                                std::span<const std::uint8_t> pixels,
                                std::span<const std::uint8_t> labels) {
  const auto count = static_cast<std::uint32_t>(labels.size());
  std::vector<std::uint32_t> sides = {count, static_cast<std::uint32_t>(shape.height),
                                      static_cast<std::uint32_t>(shape.width)};
  if (shape.channels != 1) sides.push_back(shape.channels);
  write_bytes(images_path, idx_bytes(8, sides, pixels));

  std::string name = images_path.filename();
  name.replace(name.rfind("images"), 6, "labels");
  for (const char* axes : {"idx3", "idx4"}) {
    if (const auto at = name.rfind(axes); at != std::string::npos) name[at + 3] = '1';
  }
  std::filesystem::path labels_path = images_path.parent_path() / name;
  write_bytes(labels_path, idx_bytes(8, {count}, labels));
  return labels_path;
}

Bytes encode_jpeg(ImageShape shape, std::span<const std::uint8_t> pixels,
                  const JpegOptions& options) {
  invariant(pixels.size() == shape.size(), "the pixels do not fit the shape");
  jpeg_compress_struct info{};
  jpeg_error_mgr errors{};
  info.err = jpeg_std_error(&errors);
  jpeg_create_compress(&info);
  unsigned char* file = nullptr;
  unsigned long size = 0;
  jpeg_mem_dest(&info, &file, &size);

  info.image_width = shape.width;
  info.image_height = shape.height;
  info.input_components = shape.channels;
  info.in_color_space = shape.channels == 1 ? JCS_GRAYSCALE : JCS_RGB;
  if (shape.channels == 4) info.in_color_space = JCS_CMYK;
  jpeg_set_defaults(&info);
  if (options.ycck) jpeg_set_colorspace(&info, JCS_YCCK);
  jpeg_set_quality(&info, options.quality, TRUE);
  if (options.progressive) jpeg_simple_progression(&info);
  for (int c = 0; c < info.num_components && !options.subsample; ++c) {
    info.comp_info[c].h_samp_factor = info.comp_info[c].v_samp_factor = 1;
  }

  if (options.narrow) info.comp_info[0].v_samp_factor = 1;
  info.optimize_coding = options.own_tables ? TRUE : FALSE;
  info.restart_interval = options.restart_interval;

  jpeg_start_compress(&info, TRUE);
  for (std::size_t at = 0; at < pixels.size(); at += pixels.size() / shape.height) {
    auto* row = const_cast<std::uint8_t*>(&pixels[at]);
    jpeg_write_scanlines(&info, &row, 1);
  }
  jpeg_finish_compress(&info);
  jpeg_destroy_compress(&info);
  Bytes bytes(file, file + size);
  std::free(file);
  return bytes;
}

Bytes with_exif(Bytes jpeg, std::span<const std::uint8_t> tiff) {
  Bytes segment = {0xFF, 0xE1, 0, static_cast<std::uint8_t>(8 + tiff.size()), 'E', 'x', 'i',
                   'f',  0,    0};
  for (const std::uint8_t byte : tiff) segment.push_back(byte);
  jpeg.insert(jpeg.begin() + 2, segment.begin(), segment.end());
  return jpeg;
}

Bytes exif_orientation(int orientation) {
  Bytes tiff = {'I', 'I', 42, 0, 8, 0, 0, 0, 1, 0, 0x12, 0x01, 3, 0, 1, 0, 0, 0};
  append(tiff, static_cast<std::uint64_t>(orientation));
  return tiff;
}

Bytes encode_png(ImageShape shape, std::span<const std::uint8_t> pixels,
                 const PngOptions& options) {
  Bytes file;
  png_structp png = png_create_write_struct(PNG_LIBPNG_VER_STRING, nullptr, nullptr, nullptr);
  png_infop info = png_create_info_struct(png);
  png_set_write_fn(
      png, &file,
      [](png_structp writer, png_bytep data, std::size_t count) {
        std::copy_n(data, count, std::back_inserter(*static_cast<Bytes*>(png_get_io_ptr(writer))));
      },
      nullptr);
  constexpr std::array kTypes = {PNG_COLOR_TYPE_GRAY, PNG_COLOR_TYPE_GA, PNG_COLOR_TYPE_RGB,
                                 PNG_COLOR_TYPE_RGBA};
  png_set_IHDR(png, info, shape.width, shape.height, options.wide ? 16 : 8,
               options.palette ? PNG_COLOR_TYPE_PALETTE : kTypes.at(shape.channels - 1),
               options.interlaced ? PNG_INTERLACE_ADAM7 : PNG_INTERLACE_NONE, 0, 0);
  if (options.palette) {
    std::array<png_color, 256> colours{};
    for (int v = 0; v < 256; ++v) {
      colours[v] = {static_cast<png_byte>(v), static_cast<png_byte>(255 - v), 7};
    }
    const Bytes alphas(colours.size(), 0);
    png_set_PLTE(png, info, colours.data(), colours.size());
    png_set_tRNS(png, info, alphas.data(), colours.size(), nullptr);
  }
  Bytes values;
  for (const std::uint8_t value : pixels) values.insert(values.end(), options.wide ? 2 : 1, value);
  std::vector<png_bytep> rows(shape.height);
  for (std::size_t y = 0; y < rows.size(); ++y) rows[y] = &values[y * values.size() / rows.size()];
  png_set_rows(png, info, rows.data());
  png_write_png(png, info, PNG_TRANSFORM_IDENTITY, nullptr);
  png_destroy_write_struct(&png, &info);
  return file;
}

std::vector<std::uint64_t> write_tfrecord(const std::filesystem::path& path,
                                          const std::vector<ImageRecord>& records) {
  Bytes file;
  std::vector<std::uint64_t> offsets;
  for (const ImageRecord& record : records) {
    offsets.push_back(file.size());
    const std::string example = example_of(record);
    const auto length = std::bit_cast<std::array<char, 8>>(std::uint64_t{example.size()});
    append_with_checksum(file, {length.begin(), length.end()});
    append_with_checksum(file, example);
  }
  write_bytes(path, file);
  return offsets;
}

std::vector<std::uint64_t> write_recordio(const std::filesystem::path& path,
                                          const std::vector<ImageRecord>& records,
                                          const std::filesystem::path& index_path) {
  Bytes file;
  std::string index;
  std::vector<std::uint64_t> offsets;
  for (const ImageRecord& record : records) {
    index += fmt::format("{}\t{}\n", offsets.size(), file.size());
    offsets.push_back(file.size());
    append_record(file, payload_of(record));
  }
  write_bytes(path, file);
  if (!index_path.empty()) write_bytes(index_path, Bytes(index.begin(), index.end()));
  return offsets;
}

}  // namespace paceline::test
