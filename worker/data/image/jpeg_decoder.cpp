#include "worker/data/image/jpeg_decoder.h"

#include <algorithm>
#include <string_view>
#include <vector>

#include "common/base/error.h"
#include "worker/data/image/damaged_sample.h"
#include "worker/data/image/huffman_scan.h"
#include "worker/data/image/image_format.h"
#include "worker/data/image/image_metadata.h"
#include "worker/data/image/jpeg_failure.h"

// libjpeg's header for programs that replace one of its stages. Not every system installs it. Only
// `decode_mcu` is touched, which has the same place in libjpeg-turbo 2 and 3, and
// jpeg_create_decompress refuses a library whose public structure differs from the header's.
#ifdef PACELINE_HAS_JPEGINT
#include <jpegint.h>
#endif

namespace paceline {
namespace {

// Encoders write about ten. Each is a pass over the image, so thousands would stall a thread.
constexpr int kMaxScans = 500;

// libjpeg treats the sides of a cropped row as the image's when it interpolates colour, which is
// stored at down to a quarter of the resolution. This many more columns keep that out of the part.
constexpr int kColourMargin = 4;

// After these warnings libjpeg would make up pixels. The others concern oddities that are common
// in real photographs and lose nothing, such as stray bytes or a missing end marker.
void on_message(j_common_ptr info, int /*level*/) {
  const int code = info->err->msg_code;
  const bool progressive = reinterpret_cast<j_decompress_ptr>(info)->progressive_mode != 0;
  if (code == JWRN_HIT_MARKER || code == JWRN_HUFF_BAD_CODE || code == JWRN_MUST_RESYNC ||
      (code == JWRN_JPEG_EOF && progressive)) {
    JpegFailure::raise(info);
  }
}

void on_progress(j_common_ptr info) {
  if (reinterpret_cast<j_decompress_ptr>(info)->input_scan_number <= kMaxScans) return;
  JpegFailure& failure = JpegFailure::of(info);
  std::snprintf(failure.message.data(), failure.message.size(), "more than %d scans", kMaxScans);
  std::longjmp(failure.jump, 1);
}

std::span<const std::uint8_t> without_final_zeros(std::span<const std::uint8_t> file) {
  while (!file.empty() && file.back() == 0) file = file.first(file.size() - 1);
  return file;
}

// A download that broke off may leave zeros for the rest, which libjpeg would take for pixels. A
// few are kept, as coded data may end in them.
std::span<const std::uint8_t> without_padding(std::span<const std::uint8_t> file) {
  constexpr std::size_t kZerosKept = 4;
  return file.first(std::min(file.size(), without_final_zeros(file).size() + kZerosKept));
}

bool has_end_marker(std::span<const std::uint8_t> file) {
  file = without_final_zeros(file);
  return file.size() >= 2 && file[file.size() - 2] == 0xFF && file.back() == JPEG_EOI;
}

// A callback finds the others from the address of the first member.
struct Decompression {
  jpeg_decompress_struct info{};
  HuffmanScan* scan = nullptr;
  ImageMetadata metadata;
};

// Steps over an APP1 segment, and notes where it is. libjpeg's own way to keep one copies it.
boolean on_app1_segment(j_decompress_ptr info) {
  using namespace std::string_view_literals;
  jpeg_source_mgr& source = *info->src;
  if (source.bytes_in_buffer < 2) return TRUE;
  const std::size_t length = std::clamp<std::size_t>(
      source.next_input_byte[0] << 8 | source.next_input_byte[1], 2, source.bytes_in_buffer);
  const std::string_view segment = as_chars({source.next_input_byte + 2, length - 2});
  source.next_input_byte += length;
  source.bytes_in_buffer -= length;

  ImageMetadata& metadata = reinterpret_cast<Decompression*>(info)->metadata;
  if (segment.starts_with("Exif\0\0"sv) && metadata.exif.empty()) metadata.exif = segment;
  if (segment.starts_with("http://ns.adobe.com/xap/1.0/\0"sv)) metadata.xmp = segment;
  return TRUE;
}

// Returns whether `scan` now serves libjpeg.
bool replace_huffman([[maybe_unused]] Decompression& state, [[maybe_unused]] int shrink,
                     [[maybe_unused]] JDIMENSION left, [[maybe_unused]] JDIMENSION width) {
#ifdef PACELINE_HAS_JPEGINT
  static_assert(sizeof(JBLOCK) == sizeof(HuffmanScan::Block));
  if (state.scan->start(state.info, shrink, static_cast<int>(left),
                        static_cast<int>(left + width))) {
    state.info.entropy->decode_mcu = [](j_decompress_ptr info, JBLOCKROW* blocks) -> boolean {
      reinterpret_cast<Decompression*>(info)->scan->decode_unit(
          reinterpret_cast<HuffmanScan::Block* const*>(blocks));
      return TRUE;
    };
    return true;
  }
#endif
  return false;
}

}  // namespace

struct JpegDecoder::State {
  HuffmanScan scan;
  Decompression decompression{.scan = &scan};
  jpeg_decompress_struct& info = decompression.info;
  std::span<const std::uint8_t> file;
  jpeg_progress_mgr progress{};
  JpegFailure failure;
  bool may_be_cut_short = false;
  std::vector<std::uint8_t> unused_row;
  std::vector<std::uint8_t> decoded;
  std::vector<std::uint8_t> converted;
  std::vector<JSAMPROW> rows;

  template <typename Calls>
  void guarded(Calls calls) {
    if (failure.attempt(calls)) return;
    const int code = failure.errors.msg_code;
    if (code == JERR_IMAGE_TOO_BIG) check_image_size(info.image_width, info.image_height);
    if (code == JERR_BAD_PRECISION) refuse_image_variant("a JPEG of other than 8 bits");
    if (code == JERR_SOF_UNSUPPORTED) refuse_image_variant("a lossless or hierarchical JPEG");
    fail<DamagedData>("the JPEG cannot be decoded ({})", failure.message.data());
  }
};

bool JpegDecoder::has_fast_huffman() {
#ifdef PACELINE_HAS_JPEGINT
  return true;
#else
  return false;
#endif
}

JpegDecoder::JpegDecoder(Huffman huffman) : huffman_(huffman), state_(std::make_unique<State>()) {
  state_->failure.watch(state_->info);
  state_->failure.errors.emit_message = on_message;
  state_->progress.progress_monitor = on_progress;
}

JpegDecoder::~JpegDecoder() { jpeg_destroy_decompress(&state_->info); }

Size JpegDecoder::open(std::span<const std::uint8_t> file) {
  state_->file = file = without_padding(file);
  state_->decompression.metadata = {};
  state_->may_be_cut_short = !has_end_marker(file);
  jpeg_decompress_struct& info = state_->info;
  state_->guarded([&] {
    // libjpeg keeps tables for the next image. One that lost its own must fail on every thread
    // alike, and not borrow from whichever came before.
    jpeg_destroy_decompress(&info);
    jpeg_create_decompress(&info);
    info.progress = &state_->progress;
    jpeg_mem_src(&info, file.data(), file.size());
    jpeg_set_marker_processor(&info, JPEG_APP0 + 1, on_app1_segment);
    jpeg_read_header(&info, TRUE);
  });
  check_image_size(info.image_width, info.image_height);
  return {static_cast<int>(info.image_width), static_cast<int>(info.image_height)};
}

Orientation JpegDecoder::orientation() const {
  return state_->decompression.metadata.orientation();
}

Pixels JpegDecoder::decode(Rect part, int shrink, int channels) {
  if (const std::optional<Pixels> pixels = attempt(part, shrink, channels, huffman_))
    return *pixels;
  open(state_->file);
  return *attempt(part, shrink, channels, Huffman::kLibrary);
}

std::optional<Pixels> JpegDecoder::attempt(Rect part, int shrink, int channels, Huffman huffman) {
  State& state = *state_;
  jpeg_decompress_struct& info = state.info;
  info.scale_num = 1;
  info.scale_denom = shrink;
  // It would make the pixels of an unfinished progressive file depend on the part.
  info.do_block_smoothing = FALSE;
  if (info.out_color_space != JCS_CMYK) {
    info.out_color_space = channels == 1 ? JCS_GRAYSCALE : JCS_RGB;
  }

  // libjpeg-turbo 2.1 leaves part of the colour unset in a row that is both shrunk and
  // cropped, if the colour is stored at a quarter of the resolution.
  const bool whole_rows =
      shrink > 1 && std::max(info.max_h_samp_factor, info.max_v_samp_factor) == 4;
  const int margin = whole_rows ? static_cast<int>(info.image_width) : kColourMargin;

  // libjpeg widens these columns to whole blocks.
  JDIMENSION left = std::max(part.x - margin, 0);
  JDIMENSION width = 0;
  state.guarded([&] {
    jpeg_start_decompress(&info);
    width = std::min<JDIMENSION>(part.x + part.width + margin, info.output_width) - left;
    jpeg_crop_scanline(&info, &left, &width);
  });

  const bool replaced =
      huffman == Huffman::kFastest && replace_huffman(state.decompression, shrink, left, width);

  const std::size_t stride = std::size_t{width} * info.output_components;
  if (state.decoded.size() < stride * part.height) state.decoded.resize(stride * part.height);
  state.unused_row.resize(stride);
  state.rows.resize(part.height);
  for (int y = 0; y < part.height; ++y) state.rows[y] = &state.decoded[y * stride];
  state.guarded([&] {
    if (part.y > 0) jpeg_skip_scanlines(&info, part.y);
    for (JDIMENSION done = 0; done < state.rows.size();) {
      const JDIMENSION count = jpeg_read_scanlines(&info, &state.rows[done], part.height - done);
      invariant(count > 0, "a crop reaches below its image");
      done += count;
    }
    JSAMPROW unused = state.unused_row.data();
    while (state.may_be_cut_short && info.output_scanline < info.output_height) {
      jpeg_read_scanlines(&info, &unused, 1);
    }
  });

  if (replaced && state.scan.gave_up()) return std::nullopt;

  const Pixels rows = Pixels::packed(state.decoded.data(), {static_cast<int>(width), part.height},
                                     info.output_components);
  return with_channels(rows.part({part.x - static_cast<int>(left), 0, part.width, part.height}),
                       channels, state.converted);
}

}  // namespace paceline
