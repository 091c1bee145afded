#include "worker/train/weights/provenance.h"

#include <filesystem>
#include <span>
#include <vector>

#include "common/base/error.h"
#include "common/files/input_file.h"
#include "common/run/run_directory.h"
#include "worker/nn/networks.h"
#include "worker/train/weights/epoch_files.h"
#include "worker/train/weights/initial_weights.h"
#include "worker/train/weights/model_json.h"
#include "worker/train/weights/params_file.h"

namespace paceline {
namespace {

namespace fs = std::filesystem;
using Origin = Inheritance::Origin;

Checksum checksum_of(const fs::path& path) {
  const InputFile file(path);
  std::vector<std::byte> block(std::size_t{1} << 20);
  Checksum checksum;
  while (const std::size_t count = file.read_some(checksum.bytes, block)) {
    checksum.add(std::span(block).first(count));
  }
  return checksum;
}

// What was `found`, unless that is plainly of other weights.
std::optional<Inheritance> if_true_of(const fs::path& weights,
                                      const std::optional<ModelDescription>& found) {
  if (!found) return std::nullopt;
  const Inheritance& model = found->inheritance;
  const bool holds = found->stamp ? found->stamp->checksum == checksum_of(weights)
                                  : weights_fit(build_network({model.network, model.num_layers,
                                                               model.input.value(), model.classes}),
                                                weights);
  return holds ? std::optional(model) : std::nullopt;
}

// MXNet writes PREFIX-symbol.json beside PREFIX-0001.params, and Paceline does not.
bool has_symbol_file(const fs::path& params) {
  const std::string name = params.stem();
  std::error_code ignored;
  return fs::exists(params.parent_path() / (name.substr(0, name.rfind('-')) + "-symbol.json"),
                    ignored);
}

Inheritance trace_origin(const fs::path& weights) {
  const bool params = is_params_file(weights);
  const fs::path own = description_path(weights);
  if (own != weights) {
    if (const auto described = if_true_of(weights, read_model_json(own))) return *described;
  }
  if (params && has_symbol_file(weights)) return {.origin = Origin::kMxnet};
  const fs::path folder = weights.parent_path();
  const auto nearby = if_true_of(weights, read_model_json(folder / kModelFile));
  // Such as those of a --model-prefix in the run directory.
  if (params) return nearby.value_or(Inheritance{.origin = Origin::kUnmarkedParams});
  // The model may have been renamed or copied.
  std::error_code ignored;
  const fs::path model = folder / kWeightsFile;
  if (nearby && (!fs::exists(model, ignored) || checksum_of(model) == checksum_of(weights)))
    return *nearby;
  return if_true_of(weights, read_embedded_description(weights))
      .value_or(Inheritance{.origin = nearby ? Origin::kBesideOther : Origin::kUndescribed});
}

// For one that can do without the file. If a joiner then differs from its job, it is refused.
Inheritance find_if_present(const Flags& flags) {
  try {
    return find_inheritance(flags);
  } catch (const Error&) {
    return {};
  }
}

}  // namespace

Inheritance find_inheritance(const Flags& flags) {
  if (flags.init_from.empty() && !flags.load_epoch) return {};
  const fs::path file = flags.load_epoch ? params_path(flags.model_prefix, *flags.load_epoch)
                                         : find_weights(flags.init_from);
  Inheritance inheritance = trace_origin(file);
  inheritance.file = file;
  if (flags.new_classifier) {
    inheritance.classes = 0;
    inheritance.class_names.clear();
    inheritance.label_offset = 0;
  }
  return inheritance;
}

Inheritance share_inheritance(const Flags& flags, KVStore& store) {
  if (store.joined_late()) return find_if_present(flags);
  const bool reads = store.place() == 0;
  Inheritance found;
  if (reads) found = flags.test_io ? find_if_present(flags) : find_inheritance(flags);
  std::string text = found.file.empty() ? "" : encode(found);
  std::uint64_t length = text.size();
  store
      .broadcast_bytes("the length of the inheritance",
                       std::as_writable_bytes(std::span(&length, 1)))
      .wait();
  if (length == 0) return found;
  text.resize(length);
  store.broadcast_bytes("the inheritance", std::as_writable_bytes(std::span(text))).wait();
  return reads ? found : decode_inheritance(text);
}

}  // namespace paceline
