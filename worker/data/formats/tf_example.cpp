#include "worker/data/formats/tf_example.h"

#include <fmt/format.h>

#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "common/base/error.h"
#include "common/base/units.h"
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
constexpr std::uint64_t kFloatList = 2 * 8 + kDelimited;
constexpr std::uint64_t kInt64List = 3 * 8 + kDelimited;

constexpr std::uint64_t kLongestKey = 64;
constexpr std::size_t kMostKeysListed = 30;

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

// Or the start of a very long one.
std::string key_of(const Cursor& entry) {
  std::string text;
  std::optional<Cursor> key = field_of(entry, kFirstField);
  while (key && !key->empty() && text.size() < kLongestKey) {
    text += static_cast<char>((*key->byte_at)(key->at++));
  }
  return text;
}

std::optional<Cursor> list_of(const Cursor& entry, std::uint64_t kind) {
  return field_of(field_of(entry, kEntryValue), kind);
}

template <typename Visit>
void for_each_feature(Cursor example, Visit visit) {
  while (std::optional<Cursor> features = example.take_field(kFirstField)) {
    while (const std::optional<Cursor> entry = features->take_field(kFirstField)) visit(*entry);
  }
}

[[noreturn]] void refuse_features(std::string_view lacking, const Cursor& example) {
  std::vector<std::string> keys;
  std::uint64_t more = 0;
  for_each_feature(example, [&](const Cursor& entry) {
    if (keys.size() == kMostKeysListed) {
      ++more;
      return;
    }
    keys.push_back(fmt::format("{:?} ({})", key_of(entry),
                               list_of(entry, kBytesList)   ? "bytes"
                               : list_of(entry, kInt64List) ? "int64"
                               : list_of(entry, kFloatList) ? "float"
                                                            : "empty"));
  });
  if (more > 0) keys.push_back(fmt::format("{} more", more));
  fail<DamagedData>("it has {}; its keys are {}", lacking,
                    keys.empty() ? "none" : format_list(keys));
}

// The values may be packed into fields, or have one each.
void read_label_list(Cursor list, int wanted, ExampleFields& fields) {
  while (!list.empty()) {
    const std::uint64_t tag = list.take_varint();
    Cursor values = list.take_content(tag);
    while ((tag == kFirstField || tag == kUnpackedValue) && !values.empty()) {
      const auto value = static_cast<std::int64_t>(values.take_varint());
      if (std::cmp_equal(fields.labels++, wanted)) fields.label = value;
    }
  }
}

}  // namespace

ExampleFields parse_example(std::uint64_t size, const ByteAt& byte_at, int label_index) {
  std::optional<Cursor> images;
  std::optional<Cursor> labels;
  const Cursor example{&byte_at, 0, size};
  for_each_feature(example, [&](const Cursor& entry) {
    const std::string key = key_of(entry);
    if (key == "image/encoded" || (key == "image" && !images)) {
      images = list_of(entry, kBytesList);
    } else if (key == "image/class/label" || (key == "label" && !labels)) {
      labels = list_of(entry, kInt64List);
    }
  });
  const std::optional<Cursor> image = images ? images->take_field(kFirstField) : std::nullopt;
  if (!image) refuse_features("no bytes under image/encoded or image", example);
  if (images->take_field(kFirstField)) refuse_features("several images", example);
  ExampleFields fields{.image_offset = image->at, .image_bytes = image->end - image->at};
  if (labels) read_label_list(*labels, label_index, fields);
  if (fields.labels == 0) refuse_features("no int64 under image/class/label or label", example);
  return fields;
}

}  // namespace paceline
