#include "worker/data/formats/tf_example.h"

#include <optional>
#include <string>

#include "common/base/error.h"
#include "worker/data/image/damaged_sample.h"

namespace paceline {
namespace {

using ByteAt = std::function<std::uint8_t(std::uint64_t)>;

// A field's tag is its number times eight, plus one of these.
constexpr std::uint64_t kVarint = 0;
constexpr std::uint64_t kFixed64 = 1;
constexpr std::uint64_t kDelimited = 2;
constexpr std::uint64_t kFixed32 = 5;

// Example.features, Features.feature, a map entry's key, and the values of a list are all field 1.
constexpr std::uint64_t kFirstField = 1 * 8 + kDelimited;
constexpr std::uint64_t kUnpackedValue = 1 * 8 + kVarint;
constexpr std::uint64_t kEntryValue = 2 * 8 + kDelimited;
constexpr std::uint64_t kBytesList = 1 * 8 + kDelimited;
constexpr std::uint64_t kInt64List = 3 * 8 + kDelimited;

constexpr std::uint64_t kLongestKey = 32;

[[noreturn]] void refuse() { fail<DamagedData>("it is not a tf.train.Example"); }

// The unread part of a message or of a field's content.
struct Cursor {
  const ByteAt* byte_at = nullptr;
  std::uint64_t at = 0;
  std::uint64_t end = 0;

  bool empty() const { return at == end; }

  std::uint64_t take_varint() {
    std::uint64_t value = 0;
    for (int shift = 0; shift < 64 && !empty(); shift += 7) {
      const std::uint64_t byte = (*byte_at)(at++);
      value |= (byte & 0x7F) << shift;
      if (byte < 0x80) return value;
    }
    refuse();
  }

  Cursor take_content(std::uint64_t tag) {
    const std::uint64_t type = tag % 8;
    if (type == kVarint) {
      const std::uint64_t start = at;
      take_varint();
      return {byte_at, start, at};
    }
    if (type != kDelimited && type != kFixed64 && type != kFixed32) refuse();
    const std::uint64_t length = type == kDelimited ? take_varint() : type == kFixed64 ? 8 : 4;
    if (length > end - at) refuse();
    at += length;
    return {byte_at, at - length, at};
  }

  // Moves past the next field with that tag, and returns its content.
  std::optional<Cursor> take_field(std::uint64_t wanted) {
    while (!empty()) {
      const std::uint64_t tag = take_varint();
      if (const Cursor content = take_content(tag); tag == wanted) return content;
    }
    return std::nullopt;
  }
};

std::optional<Cursor> field_of(std::optional<Cursor> message, std::uint64_t tag) {
  return message ? message->take_field(tag) : std::nullopt;
}

std::string key_of(const Cursor& entry) {
  std::string text;
  std::optional<Cursor> key = field_of(entry, kFirstField);
  if (!key || key->end - key->at > kLongestKey) return text;
  while (!key->empty()) text += static_cast<char>((*key->byte_at)(key->at++));
  return text;
}

std::optional<Cursor> first_value(const Cursor& entry, std::uint64_t kind) {
  const std::optional<Cursor> list = field_of(field_of(entry, kEntryValue), kind);
  const std::optional<Cursor> value = field_of(list, kFirstField);
  if (kind == kBytesList || (value && !value->empty())) return value;
  return field_of(list, kUnpackedValue);
}

}  // namespace

ExampleFields parse_example(std::uint64_t size, const ByteAt& byte_at) {
  std::optional<Cursor> image;
  std::optional<Cursor> label;
  Cursor example{&byte_at, 0, size};
  while (std::optional<Cursor> features = example.take_field(kFirstField)) {
    while (const std::optional<Cursor> entry = features->take_field(kFirstField)) {
      const std::string key = key_of(*entry);
      if (key == "image/encoded" || (key == "image" && !image)) {
        image = first_value(*entry, kBytesList);
      } else if (key == "image/class/label" || (key == "label" && !label)) {
        label = first_value(*entry, kInt64List);
      }
    }
  }
  if (!image) fail<DamagedData>("it has no bytes under image/encoded");
  if (!label) fail<DamagedData>("it has no integer under image/class/label");
  return {image->at, image->end - image->at, static_cast<std::int64_t>(label->take_varint())};
}

}  // namespace paceline
