#include "worker/data/dataset/image_files/image_file.h"

#include <unistd.h>

#include <array>

#include "common/base/error.h"
#include "common/files/input_file.h"
#include "worker/data/formats/recordio.h"
#include "worker/data/image/image_format.h"

namespace paceline {
namespace {

namespace fs = std::filesystem;

// Throws DamagedData where every try would fail alike.
InputFile open_image_file(const fs::path& path) {
  try {
    return InputFile(path);
  } catch (const Error&) {
    if (::access(path.c_str(), R_OK) != 0 &&
        (errno == ENOENT || errno == ENOTDIR || errno == ELOOP || errno == EACCES)) {
      fail<DamagedData>("it cannot be opened ({})", std::generic_category().message(errno));
    }
    if (std::error_code error; !fs::is_regular_file(path, error) && !error) {
      fail<DamagedData>("it is not a file");
    }
    throw;
  }
}

}  // namespace

bool may_be_image_file(const fs::path& path) {
  if (has_image_extension(path)) return true;
  if (std::error_code ignored; !fs::is_regular_file(path, ignored)) return false;
  try {
    std::array<std::uint8_t, kImageStartBytes> start{};
    const std::size_t size =
        open_image_file(path).read_some(0, std::as_writable_bytes(std::span(start)));
    return !image_format(std::span(start).first(size)).empty();
  } catch (const DamagedData&) {
    return true;
  }
}

std::span<const std::uint8_t> read_image_file(const fs::path& path,
                                              std::vector<std::uint8_t>& buffer) {
  const InputFile file = open_image_file(path);
  if (file.size() >= kRecordLimit)
    fail<DamagedData>("it is beyond the limit of 512 MiB for an image");
  if (buffer.size() < file.size()) buffer.resize(file.size());
  const std::span bytes = std::span(buffer).first(file.size());
  file.read(0, std::as_writable_bytes(bytes));
  return bytes;
}

}  // namespace paceline
