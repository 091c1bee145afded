#include "worker/data/formats/tar.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <string_view>
#include <vector>

#include "common/base/error.h"
#include "worker/data/formats/file_scan.h"

namespace paceline {
namespace {

// A view of a header block.
class TarHeader {
 public:
  explicit TarHeader(std::span<const std::uint8_t> block)
      : block_(reinterpret_cast<const char*>(block.data()), kTarBlock) {}

  bool is_zeros() const { return block_.find_first_not_of('\0') == std::string_view::npos; }

  bool checksum_holds() const {
    constexpr std::size_t kAt = 148;
    constexpr std::size_t kBytes = 8;
    const std::optional<std::uint64_t> stored = number(kAt, kBytes);
    if (!stored) return false;
    std::uint64_t sum = kBytes * ' ';
    for (const unsigned char byte : block_.substr(0, kAt)) sum += byte;
    for (const unsigned char byte : block_.substr(kAt + kBytes)) sum += byte;
    return sum == *stored;
  }

  char type() const { return block_[156]; }
  std::optional<std::uint64_t> bytes() const { return number(124, 12); }

  // GNU's form has other fields where ustar has the name's first part.
  std::string name() const {
    const std::string_view folder = text(257, 6) == "ustar" ? text(345, 155) : "";
    return fmt::format("{}{}{}", folder, folder.empty() ? "" : "/", text(0, 100));
  }

 private:
  std::string_view text(std::size_t at, std::size_t most) const {
    const std::string_view field = block_.substr(at, most);
    return field.substr(0, field.find('\0'));
  }

  // In octal, or after a byte of 0x80 in base 256.
  std::optional<std::uint64_t> number(std::size_t at, std::size_t width) const {
    std::uint64_t value = 0;
    if (block_[at] == '\x80') {
      for (const unsigned char byte : block_.substr(at + 1, width - 1)) {
        if (value >> 54 != 0) return std::nullopt;
        value = value << 8 | byte;
      }
      return value;
    }
    std::string_view digits = text(at, width);
    digits.remove_prefix(std::min(digits.find_first_not_of(' '), digits.size()));
    digits = digits.substr(0, digits.find(' '));
    const char* const end = digits.data() + digits.size();
    if (digits.empty() || std::from_chars(digits.data(), end, value, 8).ptr != end) return {};
    return value;
  }

  std::string_view block_;
};

// What the members before one say about it.
struct TarExtension {
  std::optional<std::string> name;
  std::optional<std::uint64_t> bytes;
  bool sparse = false;

  // Each record is "LENGTH KEY=VALUE\n", and counts itself.
  void add_pax(std::string_view records) {
    while (!records.empty() && records.front() != '\0') {
      const std::size_t space = records.find(' ');
      const std::uint64_t length = decimal(records.substr(0, space));
      const std::size_t equals = records.substr(0, length).find('=');
      if (length > records.size() || equals == std::string_view::npos ||
          records[length - 1] != '\n') {
        refuse();
      }
      const std::string_view key = records.substr(space + 1, equals - space - 1);
      const std::string_view value = records.substr(equals + 1, length - equals - 2);
      if (key == "path" || key == "GNU.sparse.name") name = value;
      if (key == "size") bytes = decimal(value);
      sparse = sparse || key.starts_with("GNU.sparse.");
      records.remove_prefix(length);
    }
  }

 private:
  [[noreturn]] static void refuse() { fail<DamagedData>("its pax header is malformed"); }

  static std::uint64_t decimal(std::string_view digits) {
    std::uint64_t value = 0;
    const auto [end, status] = std::from_chars(digits.data(), digits.data() + digits.size(), value);
    if (status != std::errc() || end != digits.data() + digits.size()) refuse();
    return value;
  }
};

TarMember::Kind kind_of_member(char type, const std::string& name, bool sparse) {
  const bool regular = type == '0' || type == '\0' || type == '7';
  if (type == '5' || type == 'D' || (regular && name.ends_with('/')))
    return TarMember::Kind::kFolder;
  return regular && !sparse ? TarMember::Kind::kFile : TarMember::Kind::kOther;
}

}  // namespace

bool starts_like_tar(std::span<const std::uint8_t> start) {
  return start.size() >= kTarBlock && TarHeader(start).checksum_holds();
}

std::optional<TarMember> TarArchive::member_at(std::uint64_t offset) const {
  TarExtension extension;
  std::array<std::uint8_t, kTarBlock> block{};
  const TarHeader header(block);
  for (std::uint64_t at = offset;;) {
    if (at >= size || size - at < kTarBlock) fail<CutShort>("the file is cut short");
    read(at, std::as_writable_bytes(std::span(block)));
    if (at == offset && header.is_zeros()) return std::nullopt;
    const std::optional<std::uint64_t> stated = header.bytes();
    if (!stated || !header.checksum_holds())
      fail<DamagedData>("there is no tar header at byte {}", at);

    // Pax records for one member or for all, and GNU's long name or long target of a link.
    const bool extends = std::string_view("xgLK").find(header.type()) != std::string_view::npos;
    const bool has_data = header.type() < '1' || header.type() > '6';
    const std::uint64_t bytes = !has_data ? 0
                                : extends ? *stated
                                          : extension.bytes.value_or(*stated);
    const std::uint64_t data = at + kTarBlock;
    if (extends && data - offset + bytes > kMostTarExtension) {
      fail("the tar headers at byte {} of {} are beyond the limit of 1 MiB for a member", offset,
           name);
    }
    if (bytes > size - data) {
      fail<CutShort>("the file is cut short: {} bytes are stated, and {} follow", bytes,
                     size - data);
    }
    const std::uint64_t next = data + (bytes + kTarBlock - 1) / kTarBlock * kTarBlock;
    if (!extends) {
      std::string path = extension.name.value_or(header.name());
      if (path.size() > kLongestTarName) {
        fail("the name at byte {} of {} is beyond the limit of {} bytes", offset, name,
             kLongestTarName);
      }
      const TarMember::Kind kind = kind_of_member(header.type(), path, extension.sparse);
      return TarMember{std::move(path), kind, at, bytes, next};
    }
    std::string text(bytes, '\0');
    read(data, std::as_writable_bytes(std::span(text)));
    if (header.type() == 'x') extension.add_pax(text);
    if (header.type() == 'L') extension.name = text.substr(0, text.find('\0'));
    at = next;
  }
}

TarArchive::Stretch TarArchive::skip_to_header(
    std::uint64_t from, const std::function<void(std::uint64_t)>& reach) const {
  bool zeros = true;
  std::vector<std::uint8_t> bytes;
  // Most stretches are short, and a few very long.
  for (std::uint64_t step = 4 * kTarBlock; from < size; from += bytes.size()) {
    reach(from);
    step = std::min<std::uint64_t>(2 * step, 1 << 20);
    bytes.resize(std::min(step, size - from));
    read(from, std::as_writable_bytes(std::span(bytes)));
    for (std::size_t at = 0; at + kTarBlock <= bytes.size(); at += kTarBlock) {
      const TarHeader header{std::span(bytes).subspan(at)};
      if (header.checksum_holds()) return {from + at, zeros};
      zeros = zeros && header.is_zeros();
    }
  }
  return {size, zeros};
}

}  // namespace paceline
