#include "worker/data/formats/webdataset.h"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <optional>
#include <unordered_map>
#include <utility>

#include "common/base/error.h"
#include "common/base/json.h"
#include "common/base/text.h"
#include "common/base/units.h"
#include "worker/data/formats/gzip_stream.h"
#include "worker/data/formats/recordio.h"
#include "worker/data/formats/tar.h"
#include "worker/data/image/image_format.h"

namespace paceline {
namespace {

TarArchive archive_of(const InputFile& file, std::string name) {
  return {std::move(name), file.size(),
          [&file](std::uint64_t offset, std::span<std::byte> to) { file.read(offset, to); }};
}

enum class MemberRole : std::uint8_t { kImage, kClass, kJson, kOther };

// A member that may belong to a sample.
struct SamplePart {
  TarMember member;
  std::uint64_t offset = 0;  // of its first header
  std::size_t key_length = 0;
  MemberRole role = MemberRole::kOther;

  // Nothing for a name without an ending, a hidden one, or one of WebDataset's own like __meta__.
  static std::optional<SamplePart> of(const TarMember& member, std::uint64_t offset) {
    const std::string& name = member.name;
    const std::size_t last_part = name.rfind('/') + 1;
    const std::size_t dot = name.find('.', last_part);
    const std::string_view top = std::string_view(name).substr(0, name.find('/'));
    if (dot == std::string::npos || dot == last_part ||
        (top.starts_with("__") && top.ends_with("__"))) {
      return std::nullopt;
    }
    const std::string ending = lower_case(name.substr(name.rfind('.') + 1));
    MemberRole role = MemberRole::kOther;
    if (has_image_extension(name) || ending == "img" || ending == "image")
      role = MemberRole::kImage;
    if (ending == "cls" || ending == "class" || ending == "label") role = MemberRole::kClass;
    if (ending == "json") role = MemberRole::kJson;
    return SamplePart{member, offset, dot, role};
  }

  std::string key() const { return member.name.substr(0, key_length); }
  bool has_one_ending() const { return member.name.rfind('.') == key_length; }
};

// The members of one name.
class TarSample {
 public:
  // More than this are not images with their labels.
  static constexpr std::size_t kMostParts = 256;

  bool has(const std::string& name) const {
    return std::ranges::any_of(parts_, [&](const auto& part) { return part.member.name == name; });
  }

  void add(SamplePart part, const std::string& path) {
    if (parts_.size() == kMostParts) {
      if (!has_label()) refuse_plain_tar(path);  // of files such as cat.0.jpg
      refuse(path, "over 256 members");
    }
    parts_.push_back(std::move(part));
  }

  const std::vector<SamplePart>& parts() const { return parts_; }

  bool has(MemberRole role) const {
    return std::ranges::count(parts_, role, &SamplePart::role) > 0;
  }
  bool has_label() const { return has(MemberRole::kClass) || has(MemberRole::kJson); }

  // Null if there is none. a.jpg goes before a.mask.png. Throws Error if that leaves several.
  const SamplePart* only(MemberRole role, const std::string& path) const {
    std::vector<const SamplePart*> found;
    for (const SamplePart& part : parts_) {
      if (part.role == role) found.push_back(&part);
    }
    if (std::ranges::any_of(found, &SamplePart::has_one_ending)) {
      std::erase_if(found, [](const SamplePart* part) { return !part->has_one_ending(); });
    }
    if (found.size() > 1)
      refuse(path, role == MemberRole::kImage ? "several images" : "several labels");
    return found.empty() ? nullptr : found.front();
  }

  std::string describe() const {
    UnusedFiles names;
    for (const SamplePart& part : parts_) names.add(part.member.name);
    return names.describe();
  }

 private:
  [[noreturn]] void refuse(const std::string& path, std::string_view what) const {
    fail(
        "the sample '{}' of {} has {}. It has {}.\n"
        "Members whose names agree up to the first dot are one sample, of one image and one label.",
        parts_.front().key(), path, what, describe());
  }

  std::vector<SamplePart> parts_;
};

// A number, a number in quotes, or a list of numbers. Empty for anything else.
std::vector<double> numbers_in(const Json& value) {
  if (value.is_number()) return {value.get<double>()};
  if (value.is_string()) {
    const Json inner = try_parse_json(value.get_ref<const std::string&>());
    if (inner.is_number()) return {inner.get<double>()};
  }
  std::vector<double> numbers;
  if (value.is_array() && std::ranges::all_of(value, &Json::is_number)) {
    for (const Json& number : value) numbers.push_back(number.get<double>());
  }
  return numbers;
}

// At least one. Throws DamagedData.
std::vector<double> labels_in_json(const std::string& text, const std::string& name) {
  const Json json = try_parse_json(text);
  if (json.is_discarded()) fail<DamagedData>("{} is not JSON", name);
  std::vector<double> labels = numbers_in(json);
  for (const char* key : {"label", "cls", "class", "class_id", "labels"}) {
    if (labels.empty() && json.contains(key)) labels = numbers_in(json[key]);
  }
  if (!labels.empty()) return labels;
  UnusedFiles keys;
  for (auto at = json.begin(); json.is_object() && at != json.end(); ++at) {
    keys.add(fmt::format("{:?} ({})", at.key().substr(0, 64), at->type_name()));
  }
  fail<DamagedData>("{} has no number under \"label\"{}", name,
                    keys.count > 0 ? "; it has " + keys.describe("key") : "");
}

// Whole numbers between blanks, commas or brackets. At least one. Throws DamagedData.
std::vector<double> labels_in_text(std::string_view text, const std::string& name) {
  constexpr std::string_view kBetween = " \t\r\n,[]";
  std::vector<double> labels;
  for (std::size_t at = text.find_first_not_of(kBetween); at != std::string_view::npos;
       at = text.find_first_not_of(kBetween, at)) {
    std::int64_t label = 0;
    const std::string_view word = text.substr(at, text.find_first_of(kBetween, at) - at);
    const auto [end, status] = std::from_chars(word.data(), word.data() + word.size(), label);
    if (status != std::errc() || end != word.data() + word.size()) {
      fail<DamagedData>("{} holds {:?}, and not the number of a class", name, word.substr(0, 40));
    }
    labels.push_back(static_cast<double>(label));
    at += word.size();
  }
  if (labels.empty()) fail<DamagedData>("{} is empty", name);
  return labels;
}

class ShardScanner {
 public:
  ShardScanner(const InputFile& file, const ScanOptions& options, ScanMeter& meter)
      : archive_(archive_of(file, options.name)), options_(options), meter_(meter) {}

  FileScan run() {
    list_members();
    if (stretches_.empty() && (!samples_.empty() || scan_.unused.count > 0) &&
        std::ranges::none_of(samples_, is_labelled_image)) {
      refuse_plain_tar(options_.name);
    }
    for (const TarSample& sample : samples_) take(sample);
    std::ranges::sort(labelled_, {}, &Labelled::offset);
    for (const Labelled& one : labelled_) scan_.add_record(options_.name, one.offset, one.label);
    std::ranges::move(stretches_, std::back_inserter(spoilt_));
    std::ranges::sort(spoilt_, {}, &Gap::offset);
    for (Gap& gap : spoilt_) scan_.add_gap(options_.name, std::move(gap));
    return std::move(scan_);
  }

  static bool is_labelled_image(const TarSample& sample) {
    return sample.has(MemberRole::kImage) && sample.has_label();
  }

 private:
  struct Labelled {
    std::uint64_t offset;
    double label;
  };

  void list_members() {
    const auto reach = [&](std::uint64_t offset) { meter_.reach(offset); };
    for (std::uint64_t offset = 0, next = 0;; offset = next) {
      reach(offset);
      try {
        if (const std::optional<TarMember> member = archive_.member_at(offset)) {
          add(*member, offset);
          next = member->next_offset;
          continue;
        }
        const TarArchive::Stretch stretch = archive_.skip_to_header(offset, reach);
        next = stretch.end;
        if (!stretch.zeros || !is_end_mark(offset, next)) {
          lose(offset, next, "there are zeros where a tar header should be");
        }
      } catch (const CutShort& cut) {
        const std::uint64_t from = std::min(offset, archive_.size);
        stretches_.push_back({from, archive_.size - from, cut.what(), 0, true});
        return;
      } catch (const DamagedData& damage) {
        next = archive_.skip_to_header(offset + kTarBlock, reach).end;
        lose(offset, next, damage.what());
      }
      if (next == archive_.size) return;
    }
  }

  // Two blocks of zeros, which most writers fill up to 20 blocks. Joined archives have several.
  bool is_end_mark(std::uint64_t from, std::uint64_t to) const {
    constexpr std::uint64_t kMark = 2 * kTarBlock;
    constexpr std::uint64_t kFill = 20 * kTarBlock;
    if (to - from >= kMark + kFill) return false;
    return to == archive_.size || to - from == kMark || (to - from > kMark && to % kFill == 0);
  }

  void lose(std::uint64_t from, std::uint64_t to, std::string reason) {
    if (!stretches_.empty() && stretches_.back().offset + stretches_.back().bytes == from) {
      stretches_.back().bytes += to - from;
    } else {
      stretches_.push_back({from, to - from, std::move(reason), 0});
    }
  }

  void add(const TarMember& member, std::uint64_t offset) {
    if (member.kind == TarMember::Kind::kFolder) return;
    std::optional<SamplePart> part = SamplePart::of(member, offset);
    if (!part) return leave(member);
    // A name may come again, for another sample.
    const auto [open, is_new] = open_.try_emplace(part->key());
    if (is_new || samples_[open->second].has(member.name)) {
      open->second = samples_.size();
      samples_.emplace_back();
    }
    samples_[open->second].add(*std::move(part), options_.name);
  }

  void leave(const TarMember& member) {
    scan_.unused.add(fmt::format("{} in {}", member.name, options_.name));
  }

  void take(const TarSample& sample) {
    meter_.reach(archive_.size);
    const SamplePart* image = sample.only(MemberRole::kImage, options_.name);
    const SamplePart* label = sample.only(MemberRole::kClass, options_.name);
    if (image == nullptr && label == nullptr) {
      if (!join_stretch(sample)) {
        for (const SamplePart& part : sample.parts()) leave(part.member);
      }
      return;
    }
    if (label == nullptr) label = sample.only(MemberRole::kJson, options_.name);
    if ((image == nullptr || label == nullptr) && join_stretch(sample)) return;
    try {
      if (image == nullptr) fail<DamagedData>("it has no image, only {}", sample.describe());
      if (label == nullptr) fail<DamagedData>("{} has no .cls or .json", image->member.name);
      require_file(image->member, kRecordLimit - 1, "512 MiB for an image");
      labelled_.push_back({image->offset, read_label(*label)});
    } catch (const DamagedData& damage) {
      const SamplePart& first = sample.parts().front();
      std::uint64_t bytes = 0;
      for (const SamplePart& part : sample.parts()) bytes += part.member.next_offset - part.offset;
      spoilt_.push_back({first.offset, bytes, damage.what()});
      return;
    }
    for (const SamplePart& part : sample.parts()) {
      if (part.role == MemberRole::kImage && &part != image) leave(part.member);
    }
  }

  // What is left of a sample at the edge of a lost stretch counts with that.
  bool join_stretch(const TarSample& sample) {
    const std::uint64_t from = sample.parts().front().offset;
    std::uint64_t to = from;
    for (const SamplePart& part : sample.parts()) {
      if (std::exchange(to, part.member.next_offset) != part.offset) return false;
    }
    to = std::min(to, archive_.size);
    const auto after = std::ranges::lower_bound(stretches_, to, {}, &Gap::offset);
    if (after != stretches_.end() && after->offset == to) {
      after->offset = from;
      after->bytes += to - from;
      return true;
    }
    if (after == stretches_.begin() || after[-1].offset + after[-1].bytes != from) return false;
    after[-1].bytes += to - from;
    return true;
  }

  static void require_file(const TarMember& member, std::uint64_t most, std::string_view limit) {
    if (member.kind != TarMember::Kind::kFile) {
      fail<DamagedData>(
          "{} is a link or a special file; tar stores the content with "
          "--dereference --hard-dereference",
          member.name);
    }
    if (member.bytes > most) fail<DamagedData>("{} is beyond the limit of {}", member.name, limit);
  }

  double read_label(const SamplePart& part) const {
    const TarMember& member = part.member;
    require_file(member, kLongestLabelMember, "128 KiB for a label");
    std::string text(member.bytes, '\0');
    archive_.read(member.header_offset + kTarBlock, std::as_writable_bytes(std::span(text)));
    const std::vector<double> labels = part.role == MemberRole::kJson
                                           ? labels_in_json(text, member.name)
                                           : labels_in_text(text, member.name);
    if (!tells_class(labels.size(), options_.label_index)) {
      refuse_labels(fmt::format("{} in {}", member.name, options_.name), labels.size(),
                    options_.label_index);
    }
    return labels[options_.label_index.value_or(0)];
  }

  TarArchive archive_;
  const ScanOptions& options_;
  ScanMeter& meter_;
  std::vector<TarSample> samples_;
  std::unordered_map<std::string, std::size_t> open_;  // the last sample of each name
  std::vector<Gap> stretches_;                         // without sound headers, in order
  std::vector<Gap> spoilt_;                            // samples that cannot be used
  std::vector<Labelled> labelled_;
  FileScan scan_;
};

TarMember required_member(const InputFile& file, std::uint64_t offset) {
  std::optional<TarMember> member = archive_of(file, file.path()).member_at(offset);
  if (!member) fail<DamagedData>("there is no tar header at byte {}", offset);
  return *std::move(member);
}

// The files in the first 16 MiB of an archive, which may be gzip, up to any damage.
std::vector<TarMember> first_members(const InputFile& file) {
  constexpr std::uint64_t kLookedAt = 16 << 20;
  TarArchive archive = archive_of(file, file.path());
  std::vector<std::uint8_t> start;
  if (is_gzip(file)) {
    start = first_content(file, kLookedAt);
    archive.size = start.size();
    archive.read = [&](std::uint64_t offset, std::span<std::byte> to) {
      std::ranges::copy(std::as_bytes(std::span(start)).subspan(offset, to.size()), to.begin());
    };
  }
  std::vector<TarMember> members;
  try {
    for (std::uint64_t offset = 0; offset < kLookedAt;) {
      std::optional<TarMember> member = archive.member_at(offset);
      if (!member) break;
      offset = member->next_offset;
      if (member->kind != TarMember::Kind::kFolder) members.push_back(*std::move(member));
    }
  } catch (const DamagedData&) {
    return members;
  }
  return members;
}

}  // namespace

bool is_webdataset(const InputFile& file) {
  std::unordered_map<std::string, bool> is_image_by_key;
  for (const TarMember& member : first_members(file)) {
    const std::optional<SamplePart> part = SamplePart::of(member, 0);
    if (!part || part->role == MemberRole::kOther) continue;
    const bool is_image = part->role == MemberRole::kImage;
    if (is_image_by_key.try_emplace(part->key(), is_image).first->second != is_image) return true;
  }
  return false;
}

FileScan scan_webdataset(const InputFile& file, const ScanOptions& options, ScanMeter& meter) {
  return ShardScanner(file, options, meter).run();
}

std::span<const std::uint8_t> read_tar_member(const InputFile& file, std::uint64_t offset,
                                              std::vector<std::uint8_t>& buffer) {
  const TarMember member = required_member(file, offset);
  if (member.bytes >= kRecordLimit)
    fail<DamagedData>("it is beyond the limit of 512 MiB for an image");
  buffer.resize(member.bytes);
  file.read(member.header_offset + kTarBlock, std::as_writable_bytes(std::span(buffer)));
  return buffer;
}

std::string name_tar_member(const InputFile& file, std::uint64_t offset) {
  return required_member(file, offset).name;
}

void refuse_plain_tar(const std::string& path) {
  UnusedFiles members;
  for (const TarMember& member : first_members(InputFile(path))) members.add(member.name);
  fail(
      "{} is a tar archive, but no WebDataset shard: no image has a .cls or .json of its name.\n"
      "{}Unpack it with `tar -xf`, and give its class folders, or a label file for its images.",
      path,
      members.count > 0 ? fmt::format("It starts with {}.\n", format_list(members.named)) : "");
}

}  // namespace paceline
