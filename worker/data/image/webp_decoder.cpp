#include "worker/data/image/webp_decoder.h"

#include <webp/decode.h>
#include <webp/demux.h>

#include <memory>
#include <new>
#include <string_view>

#include "common/base/error.h"
#include "worker/data/image/damaged_sample.h"
#include "worker/data/image/image_metadata.h"

namespace paceline {
namespace {

void check_webp(VP8StatusCode status) {
  if (status == VP8_STATUS_OUT_OF_MEMORY) throw std::bad_alloc();
  if (status == VP8_STATUS_OK) return;
  fail<DamagedData>("the WebP cannot be decoded (it is {})",
                    status == VP8_STATUS_NOT_ENOUGH_DATA ? "cut short" : "corrupt");
}

// Empty if there is none.
std::string_view webp_chunk(const WebPDemuxer* parts, const char* name) {
  WebPChunkIterator found{};
  WebPDemuxGetChunk(parts, name, 1, &found);
  const std::string_view chunk = as_chars({found.chunk.bytes, found.chunk.size});
  WebPDemuxReleaseChunkIterator(&found);
  return chunk;
}

}  // namespace

void decode_webp(std::span<const std::uint8_t> file, Raster& raster) {
  const WebPData data{file.data(), file.size()};
  WebPDemuxState state = WEBP_DEMUX_PARSE_ERROR;
  const std::unique_ptr<WebPDemuxer, void (*)(WebPDemuxer*)> parts(WebPDemuxPartial(&data, &state),
                                                                   WebPDemuxDelete);
  if (state == WEBP_DEMUX_PARSE_ERROR) check_webp(VP8_STATUS_BITSTREAM_ERROR);
  if (!parts || state != WEBP_DEMUX_DONE) check_webp(VP8_STATUS_NOT_ENOUGH_DATA);

  // A still image is one frame that fills the canvas.
  WebPIterator frame{};
  if (WebPDemuxGetFrame(parts.get(), 1, &frame) == 0) check_webp(VP8_STATUS_BITSTREAM_ERROR);
  const Rect place{frame.x_offset, frame.y_offset, frame.width, frame.height};
  const WebPData coded = frame.fragment;
  WebPDemuxReleaseIterator(&frame);

  WebPDecoderConfig config;
  invariant(WebPInitDecoderConfig(&config) != 0, "libwebp differs from its header");
  check_webp(WebPGetFeatures(coded.bytes, coded.size, &config.input));
  constexpr int kLossyFormat = 1;
  const ImageMetadata metadata{webp_chunk(parts.get(), "EXIF"), webp_chunk(parts.get(), "XMP ")};
  const MutablePixels canvas = raster.start(
      WebPDemuxGetI(parts.get(), WEBP_FF_CANVAS_WIDTH),
      WebPDemuxGetI(parts.get(), WEBP_FF_CANVAS_HEIGHT), config.input.has_alpha != 0 ? 4 : 3,
      {.orientation = metadata.orientation(), .lossy = config.input.format == kLossyFormat});

  // The demuxer has seen to it that the frame lies within the canvas.
  const MutablePixels to = canvas.part(place);
  config.output.colorspace = to.channels == 4 ? MODE_RGBA : MODE_RGB;
  config.output.is_external_memory = 1;
  config.output.u.RGBA = {to.data, static_cast<int>(to.stride),
                          to.stride * (to.height - 1) + to.row_bytes()};
  check_webp(WebPDecode(coded.bytes, coded.size, &config));
}

}  // namespace paceline
