#include "worker/data/image/gif_decoder.h"

#include <gif_lib.h>

#include <algorithm>
#include <array>
#include <memory>
#include <new>
#include <utility>
#include <vector>

#include "common/base/error.h"
#include "worker/data/image/damaged_sample.h"

namespace paceline {
namespace {

using GifPalette = std::array<std::array<std::uint8_t, 4>, 256>;  // RGB and alpha

class GifReading {
 public:
  explicit GifReading(std::span<const std::uint8_t> file) : unread_(file) {
    int error = 0;
    gif_.reset(DGifOpen(this, on_read, &error));
    if (!gif_) refuse(error);
  }

  void read_first_frame(Raster& raster) {
    find_frame();
    const GifImageDesc& frame = gif_->Image;
    check_image_size(frame.Width, frame.Height);
    // A frame may cover only a part of the screen, or reach beyond it.
    const MutablePixels screen = raster.start(std::max(gif_->SWidth, frame.Left + frame.Width),
                                              std::max(gif_->SHeight, frame.Top + frame.Height), 4);
    const GifPalette colours = palette();
    const auto paint = [&](const std::vector<GifPixelType>& indexes, std::uint8_t* row) {
      for (const GifPixelType index : indexes) row = std::copy_n(colours[index].begin(), 4, row);
    };
    std::vector<GifPixelType> line(screen.width, std::max(clear_index_, 0));
    if (frame.Width != screen.width || frame.Height != screen.height) {
      for (int y = 0; y < screen.height; ++y) paint(line, screen.row(y));
    }

    const MutablePixels to = screen.part({frame.Left, frame.Top, frame.Width, frame.Height});
    line.resize(to.width);
    // Each pass's first row, and its step.
    using Passes = std::vector<std::pair<int, int>>;
    const Passes passes = frame.Interlace ? Passes{{0, 8}, {4, 8}, {2, 4}, {1, 2}} : Passes{{0, 1}};
    for (const auto& [first, step] : passes) {
      for (int y = first; y < to.height; y += step) {
        check(DGifGetLine(gif_.get(), line.data(), to.width));
        paint(line, to.row(y));
      }
    }
  }

 private:
  struct Close {
    void operator()(GifFileType* gif) const { DGifCloseFile(gif, nullptr); }
  };

  static int on_read(GifFileType* gif, GifByteType* to, int wanted) {
    GifReading& reading = *static_cast<GifReading*>(gif->UserData);
    const std::size_t count = std::min<std::size_t>(wanted, reading.unread_.size());
    std::copy_n(reading.unread_.begin(), count, to);
    reading.unread_ = reading.unread_.subspan(count);
    return static_cast<int>(count);
  }

  [[noreturn]] void refuse(int error) const {
    if (error == D_GIF_ERR_NOT_ENOUGH_MEM) throw std::bad_alloc();
    const char* reason = unread_.empty() ? "it is cut short" : GifErrorString(error);
    fail<DamagedData>("the GIF cannot be decoded ({})", reason != nullptr ? reason : "corrupt");
  }

  void check(int status) const {
    if (status == GIF_ERROR) refuse(gif_->Error);
  }

  void find_frame() {
    for (;;) {
      GifRecordType type = UNDEFINED_RECORD_TYPE;
      check(DGifGetRecordType(gif_.get(), &type));
      if (type == IMAGE_DESC_RECORD_TYPE) break;
      if (type != EXTENSION_RECORD_TYPE) fail<DamagedData>("the GIF has no frame");
      int code = 0;
      GifByteType* block = nullptr;  // its length, and then its bytes
      check(DGifGetExtension(gif_.get(), &code, &block));
      if (GraphicsControlBlock control{};
          code == GRAPHICS_EXT_FUNC_CODE && block != nullptr &&
          DGifExtensionToGCB(block[0], block + 1, &control) == GIF_OK) {
        clear_index_ = control.TransparentColor;
      }
      while (block != nullptr) check(DGifGetExtensionNext(gif_.get(), &block));
    }
    check(DGifGetImageDesc(gif_.get()));
  }

  // As in Pillow, a file without one is grey, and an index beyond it is black.
  GifPalette palette() const {
    const ColorMapObject* map =
        gif_->Image.ColorMap != nullptr ? gif_->Image.ColorMap : gif_->SColorMap;
    GifPalette colours{};
    for (int i = 0; i < std::ssize(colours); ++i) {
      const auto grey = static_cast<std::uint8_t>(map == nullptr ? i : 0);
      const GifColorType colour =
          map != nullptr && i < map->ColorCount ? map->Colors[i] : GifColorType{grey, grey, grey};
      colours[i] = {colour.Red, colour.Green, colour.Blue,
                    static_cast<std::uint8_t>(i == clear_index_ ? 0 : 255)};
    }
    return colours;
  }

  std::span<const std::uint8_t> unread_;
  std::unique_ptr<GifFileType, Close> gif_;
  int clear_index_ = NO_TRANSPARENT_COLOR;
};

}  // namespace

void decode_gif(std::span<const std::uint8_t> file, Raster& raster) {
  GifReading(file).read_first_frame(raster);
}

}  // namespace paceline
