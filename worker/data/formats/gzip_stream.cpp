#include "worker/data/formats/gzip_stream.h"

#include <zlib.h>

#include <algorithm>
#include <array>
#include <new>

#include "common/base/error.h"

namespace paceline {

bool is_gzip(const InputFile& file) {
  std::array<std::uint8_t, 3> start{};
  file.read_some(0, std::as_writable_bytes(std::span(start)));
  return start == std::array<std::uint8_t, 3>{0x1F, 0x8B, Z_DEFLATED};
}

void GzipStream::End::operator()(z_stream_s* stream) const {
  inflateEnd(stream);
  std::default_delete<z_stream>()(stream);
}

GzipStream::GzipStream(const InputFile& file, std::uint64_t allowance)
    : file_(file), allowance_(allowance), stream_(new z_stream{}), input_(64 << 10) {
  constexpr int kGzipOnly = 16;
  if (inflateInit2(stream_.get(), MAX_WBITS + kGzipOnly) != Z_OK) throw std::bad_alloc();
}

std::uint64_t GzipStream::position() const { return fetched_ - stream_->avail_in; }

bool GzipStream::has_input() {
  if (stream_->avail_in == 0) {
    stream_->next_in = input_.data();
    stream_->avail_in = file_.read_some(fetched_, std::as_writable_bytes(std::span(input_)));
    fetched_ += stream_->avail_in;
  }
  return stream_->avail_in > 0;
}

// tar pads its output with zeros. They are not passed over further than that, as more are a hole.
bool GzipStream::next_member() {
  constexpr std::uint64_t kMostPadding = 10240;
  const bool near_end = file_.size() - position() < kMostPadding;
  for (; near_end && has_input() && *stream_->next_in == 0; --stream_->avail_in) ++stream_->next_in;
  in_member_ = has_input() && inflateReset(stream_.get()) == Z_OK;
  return in_member_;
}

std::size_t GzipStream::read_some(std::span<std::uint8_t> to) {
  const std::string& path = file_.path().native();
  std::size_t done = 0;
  while (done < to.size() && (in_member_ || next_member())) {
    has_input();
    const std::size_t room = std::min<std::size_t>(to.size() - done, 1 << 20);
    stream_->next_out = &to[done];
    stream_->avail_out = room;
    const int status = inflate(stream_.get(), Z_NO_FLUSH);
    if (status == Z_MEM_ERROR) throw std::bad_alloc();
    if (status == Z_BUF_ERROR) {
      fail("{} is cut short: its gzip stream does not end.\nCopy it again.", path);
    }
    if (status != Z_OK && status != Z_STREAM_END) {
      fail("{} is damaged before byte {}: {}.\nCopy it again.", path, position(),
           stream_->msg != nullptr ? stream_->msg : "it is not gzip");
    }
    in_member_ = status == Z_OK;
    done += room - stream_->avail_out;
    produced_ += room - stream_->avail_out;
    if (produced_ > allowance_ + kMostGrowth * position()) {
      fail(
          "{} unpacks to over {} times its size, which is the limit.\n"
          "If that is right, unpack it with gunzip.",
          path, kMostGrowth);
    }
  }
  return done;
}

std::vector<std::uint8_t> first_content(const InputFile& file, std::size_t count) {
  std::vector<std::uint8_t> start(count);
  start.resize(is_gzip(file) ? GzipStream(file).read_some(start)
                             : file.read_some(0, std::as_writable_bytes(std::span(start))));
  return start;
}

}  // namespace paceline
