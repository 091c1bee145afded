#include "common/run/checkpoint_manifest.h"

#include <zlib.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <set>

#include "common/base/error.h"
#include "common/base/json.h"
#include "common/base/units.h"
#include "common/base/version.h"
#include "common/files/input_file.h"
#include "common/protocol/chunk_layout.h"

namespace paceline {
namespace {

static_assert(kChunkElements == 16384, "version 1 counts updates by chunks of this size");

constexpr const char* kFormat = "paceline-checkpoint";
constexpr std::uint64_t kMostManifestBytes = std::uint64_t{256} << 20;
constexpr int kDeepest = 16;
// In the order of UpdateRule.
constexpr std::array kRules = {"assign",          "sgd",        "nag",       "adam", "adamw",
                               "running-average", "torch-adam", "outer-step"};
static_assert(kRules.size() == static_cast<std::size_t>(UpdateRule::kOuterStep) + 1);

// In the order of RowRule, and of FirstRows::Kind.
constexpr std::array kRowRules = {"assign",          "sgd",        "nag", "adagrad",
                                  "rowwise-adagrad", "sparse-adam"};
static_assert(kRowRules.size() == static_cast<std::size_t>(RowRule::kSparseAdam) + 1);
constexpr std::array kFirstRowKinds = {"zeros", "normal", "uniform"};
static_assert(kFirstRowKinds.size() == static_cast<std::size_t>(FirstRows::Kind::kUniform) + 1);

constexpr std::array kRowOptimizerFields = {
    std::pair{"learning_rate", &RowOptimizer::learning_rate},
    std::pair{"momentum", &RowOptimizer::momentum},
    std::pair{"weight_decay", &RowOptimizer::weight_decay},
    std::pair{"beta1", &RowOptimizer::beta1},
    std::pair{"beta2", &RowOptimizer::beta2},
    std::pair{"epsilon", &RowOptimizer::epsilon},
    std::pair{"rate_decay", &RowOptimizer::rate_decay},
    std::pair{"initial_accumulator", &RowOptimizer::initial_accumulator},
    std::pair{"rescale", &RowOptimizer::rescale}};
constexpr std::array kTableCounts = {std::pair{"version", &ManifestTable::version},
                                     std::pair{"least_version", &ManifestTable::least_version},
                                     std::pair{"state_version", &ManifestTable::state_version},
                                     std::pair{"steps", &ManifestTable::steps},
                                     std::pair{"rows_held", &ManifestTable::rows_held},
                                     std::pair{"sightings_held", &ManifestTable::sightings_held},
                                     std::pair{"nonfinite", &ManifestTable::nonfinite}};

std::string hex(std::uint32_t crc) { return fmt::format("{:08x}", crc); }

std::string checksum_line(std::string_view rest) {
  Checksum checksum;
  checksum.add(std::as_bytes(std::span(rest)));
  return fmt::format("{{\"crc32\": \"{}\",\n", hex(checksum.crc));
}

Json to_json(const ManifestKey& key) {
  Json json{{"name", key.name}, {"shape", key.layout.shape}};
  if (!key.layout.axis_order.empty()) json["axis_order"] = key.layout.axis_order;
  if (!key.layout.file_shape.empty()) json["file_shape"] = key.layout.file_shape;
  if (!key.counter_name.empty()) json["counter"] = key.counter_name;
  json["state_arrays"] = key.state_arrays;
  if (!key.residuals.empty()) json["residuals"] = key.residuals;
  Json& updates = json["updates"] = Json::array();
  for (const UpdateCounts& counts : key.counts) {
    updates.push_back(Json::array(
        {kRules.at(static_cast<std::size_t>(counts.rule)), counts.updates, counts.under_rule}));
  }
  return json;
}

Json table_to_json(const ManifestTable& table) {
  Json json{{"name", table.name}};
  if (table.spec.rows) json["rows"] = *table.spec.rows;
  json["width"] = table.spec.width;
  json["admit_after"] = table.spec.admit_after;
  json["memory_limit"] = table.spec.memory_limit;
  json["first_rows"] = {{"kind", kFirstRowKinds.at(static_cast<std::size_t>(table.first.kind))},
                        {"scale", table.first.scale},
                        {"seed", table.first.seed}};
  if (table.optimizer) {
    Json& optimizer = json["optimizer"];
    optimizer["rule"] = kRowRules.at(static_cast<std::size_t>(table.optimizer->rule));
    for (const auto& [name, field] : kRowOptimizerFields) optimizer[name] = *table.optimizer.*field;
  }
  for (const auto& [name, field] : kTableCounts) json[name] = table.*field;
  json["first_file"] = table.first_file;
  return json;
}

std::uint64_t count_of(const Json& json,
                       std::uint64_t most = std::numeric_limits<std::uint64_t>::max()) {
  if (!json.is_number_unsigned() || json.get<std::uint64_t>() > most) {
    fail("{:.40} stands where a count up to {} belongs", to_line(json), most);
  }
  return json.get<std::uint64_t>();
}

const Json& list_of(const Json& json) {
  if (!json.is_array()) fail("{:.40} stands where a list belongs", to_line(json));
  return json;
}

template <typename Count>
std::vector<Count> counts_in(const Json& object, const char* field, std::uint64_t most) {
  std::vector<Count> counts;
  if (!object.contains(field)) return counts;
  for (const Json& item : list_of(object[field])) {
    counts.push_back(static_cast<Count>(count_of(item, most)));
  }
  return counts;
}

template <typename Enum>
Enum parse_choice(const std::string& name, std::span<const char* const> names, const char* what) {
  const auto found = std::find(names.begin(), names.end(), name);
  if (found == names.end()) fail("'{:.40}' is no {}", name, what);
  return static_cast<Enum>(found - names.begin());
}

UpdateCounts parse_counts(const Json& json) {
  return {parse_choice<UpdateRule>(json.at(0), kRules, "update rule"), count_of(json.at(1)),
          count_of(json.at(2))};
}

ManifestKey parse_key(const Json& json) {
  constexpr std::uint64_t kMostAxes = 1000;
  ManifestKey key{
      .name = json.at("name"),
      .counter_name = json.value("counter", ""),
      .layout = {counts_in<std::uint64_t>(json, "shape", kMaxKeyElements),
                 counts_in<std::uint32_t>(json, "axis_order", kMostAxes),
                 counts_in<std::uint64_t>(json, "file_shape", kMaxKeyElements)},
      .state_arrays = static_cast<int>(count_of(json.at("state_arrays"), kMostStateArrays)),
      .residuals = counts_in<int>(json, "residuals", std::numeric_limits<int>::max())};
  validate(key.layout);
  // Each stands for a tensor that is read.
  if (std::set(key.residuals.begin(), key.residuals.end()).size() != key.residuals.size())
    fail("key '{}' has a worker's residual twice", key.name);
  for (const Json& counts : list_of(json.at("updates"))) key.counts.push_back(parse_counts(counts));
  const std::uint64_t elements = element_count(key.layout.shape);
  const std::uint64_t chunks = (elements + kChunkElements - 1) / kChunkElements;
  if (elements > kMaxKeyElements || (key.counts.size() != 1 && key.counts.size() != chunks)) {
    fail("the updates of key '{}' do not fit its shape", key.name);
  }
  return key;
}

ManifestTable parse_table(const Json& json, std::size_t files) {
  constexpr std::uint64_t kMost32 = std::numeric_limits<std::uint32_t>::max();
  ManifestTable table{.name = json.at("name")};
  if (json.contains("rows")) table.spec.rows = count_of(json["rows"]);
  table.spec.width = static_cast<std::uint32_t>(count_of(json.at("width"), kMost32));
  table.spec.admit_after = static_cast<std::uint32_t>(count_of(json.at("admit_after"), kMost32));
  table.spec.memory_limit = count_of(json.at("memory_limit"));
  validate(table.spec, table.name);
  const Json& first = json.at("first_rows");
  const double scale = first.at("scale");
  if (std::abs(scale) > std::numeric_limits<float>::max()) fail("{} is no float32", scale);
  table.first = {parse_choice<FirstRows::Kind>(first.at("kind"), kFirstRowKinds, "kind of rows"),
                 static_cast<float>(scale), count_of(first.at("seed"))};
  if (json.contains("optimizer")) {
    RowOptimizer& optimizer = table.optimizer.emplace();
    optimizer.rule = parse_choice<RowRule>(json["optimizer"].at("rule"), kRowRules, "update rule");
    for (const auto& [name, field] : kRowOptimizerFields)
      optimizer.*field = json["optimizer"].at(name);
    validate(optimizer, table.name);
  }
  for (const auto& [name, field] : kTableCounts) table.*field = count_of(json.at(name));
  if (std::max(table.least_version, table.state_version) > table.version)
    fail("the versions of table '{}' do not fit each other", table.name);
  table.first_file = count_of(json.at("first_file"));
  if (table.first_file >= files) fail("it lists no file for table '{}'", table.name);
  return table;
}

Checksum parse_checksum(const Json& json) {
  const std::string crc = json.at("crc32");
  if (crc.size() != 8 || crc.find_first_not_of("0123456789abcdef") != std::string::npos) {
    fail("'{:.40}' is no CRC-32", crc);
  }
  return {count_of(json.at("bytes")), static_cast<std::uint32_t>(std::stoul(crc, nullptr, 16))};
}

Manifest from_json(const Json& json) {
  if (json.at("format") != kFormat) fail("it is not a checkpoint's");
  const std::uint64_t version = count_of(json.at("version"));
  if (version > kCheckpointVersion) {
    fail<NewerFormat>(
        "it has format version {}, and this build reads up to version {}.\n  Use the Paceline "
        "that wrote it ({:.40}), or a later one.",
        version, kCheckpointVersion, json.value("written_by", "unknown"));
  }
  Manifest manifest{.step = count_of(json.at("step"))};
  for (const Json& setting : list_of(json.at("settings"))) {
    manifest.settings.emplace_back(setting.at(0), setting.at(1));
  }
  for (const Json& file : list_of(json.at("files"))) {
    const std::string name = file.at("name");
    if (name.empty() || name.find_first_of(std::string_view("/\0", 2)) != std::string::npos) {
      fail("'{:.40}' is no name of a file", name);
    }
    manifest.files[name] = parse_checksum(file);
  }
  std::set<std::string> names;
  for (const Json& key : list_of(json.at("keys"))) {
    const std::string& name = manifest.keys.emplace_back(parse_key(key)).name;
    if (!names.insert(name).second) fail("it has key '{}' twice", name);
  }
  if (version < 2) return manifest;
  const std::size_t table_files = manifest.table_files();
  for (const Json& table : list_of(json.at("tables"))) {
    const std::string& name = manifest.tables.emplace_back(parse_table(table, table_files)).name;
    if (!names.insert(name).second) fail("it has table '{}' twice", name);
  }
  return manifest;
}

// A link that leads nowhere may stand for a disk that is not mounted, and is not missing.
InputFile open_part(const std::filesystem::path& path) {
  std::error_code ignored;
  if (std::filesystem::symlink_status(path, ignored).type() ==
          std::filesystem::file_type::not_found &&
      std::filesystem::is_directory(path.parent_path(), ignored)) {
    fail<DamagedCheckpoint>("{} is missing", path.filename().string());
  }
  return InputFile(path);
}

void verify_file(const std::filesystem::path& path, const Checksum& expected) {
  const std::string name = path.filename();
  const InputFile file = open_part(path);
  if (file.size() != expected.bytes) {
    fail<DamagedCheckpoint>("{} has {} bytes in place of {}", name, file.size(), expected.bytes);
  }
  std::vector<std::byte> buffer(std::size_t{256} << 10);
  Checksum checksum;
  while (const std::size_t count = file.read_some(checksum.bytes, buffer)) {
    checksum.add(std::span(buffer).first(count));
  }
  if (checksum != expected) fail<DamagedCheckpoint>("{} does not match its checksum", name);
}

}  // namespace

void Checksum::add(std::span<const std::byte> more) {
  // zlib takes a null pointer as a request to start again.
  if (more.empty()) return;
  crc = static_cast<std::uint32_t>(
      ::crc32_z(crc, reinterpret_cast<const Bytef*>(more.data()), more.size()));
  bytes += more.size();
}

std::string table_file_name(std::size_t number) {
  return fmt::format("{}{:02}.safetensors", kTablesPrefix, number);
}

StateShape ManifestTable::state_shape() const {
  return optimizer ? paceline::state_shape(*optimizer, spec.width) : StateShape();
}

std::size_t Manifest::table_files() const {
  std::size_t count = 0;
  while (files.contains(table_file_name(count))) ++count;
  return count;
}

std::string seal_manifest(std::string_view rest) { return checksum_line(rest).append(rest); }

std::string format_manifest(const Manifest& manifest) {
  std::string text = fmt::format(
      " \"format\": \"{}\",\n \"version\": {},\n \"written_by\": \"{}\",\n \"step\": {}", kFormat,
      manifest.tables.empty() ? 1 : kCheckpointVersion, build_name(), manifest.step);
  // An item to a line.
  const auto add_list = [&](const char* name, const auto& items, const auto& convert) {
    text += fmt::format(",\n \"{}\": [", name);
    for (const auto& item : items) {
      text += (text.back() == '[' ? "\n  " : ",\n  ") + to_text(convert(item), -1);
      text.pop_back();
    }
    text += "]";
  };
  add_list("settings", manifest.settings, [](const auto& setting) {
    return Json::array({setting.first, setting.second});
  });
  add_list("files", manifest.files, [](const auto& file) {
    return Json{
        {"name", file.first}, {"bytes", file.second.bytes}, {"crc32", hex(file.second.crc)}};
  });
  add_list("keys", manifest.keys, to_json);
  if (!manifest.tables.empty()) add_list("tables", manifest.tables, table_to_json);
  return seal_manifest(text + "}\n");
}

Manifest parse_manifest(std::string_view text) {
  // The checksum comes first, so that a flipped bit is never taken for a newer version.
  const std::size_t line_end = text.find('\n');
  if (line_end == std::string_view::npos ||
      !text.starts_with(checksum_line(text.substr(line_end + 1)))) {
    fail<DamagedCheckpoint>("{} does not match its checksum", kManifestFile);
  }
  try {
    if (nests_deeper_than(kDeepest, text)) fail("it is nested too deeply");
    return from_json(parse_json(text));
  } catch (const NewerFormat&) {
    throw;
  } catch (const Error& error) {
    fail<DamagedCheckpoint>("{} is malformed: {}", kManifestFile, error.what());
  } catch (const Json::exception& error) {
    fail<DamagedCheckpoint>("{} is malformed: {:.200}", kManifestFile, error.what());
  }
}

Manifest read_manifest(const std::filesystem::path& folder) {
  const InputFile file = open_part(folder / kManifestFile);
  if (file.size() > kMostManifestBytes) {
    fail("{} is larger than {}", kManifestFile, format_bytes(kMostManifestBytes));
  }
  std::string text(file.size(), '\0');
  file.read(0, std::as_writable_bytes(std::span(text)));
  return parse_manifest(text);
}

Manifest verify_checkpoint(const std::filesystem::path& folder) {
  Manifest manifest = read_manifest(folder);
  for (const auto& [name, checksum] : manifest.files) verify_file(folder / name, checksum);
  return manifest;
}

}  // namespace paceline
