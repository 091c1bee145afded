#pragma once

#include <map>
#include <mutex>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "common/protocol/chunk_layout.h"
#include "proto/keys.pb.h"
#include "worker/kvstore/requests.h"
#include "worker/kvstore/staging/arena.h"
#include "worker/kvstore/staging/key_call.h"

namespace paceline {

// A store's keys. It checks the arguments of calls against them, and throws Error for a wrong one.
// Any thread may call.
class KeyTable {
 public:
  struct Rules {
    int servers = 1;
    bool async = false;
    bool resident = false;  // keys that start on a device stay there, unless values are coded
    DType wire_type = DType::kFloat32;
    GradientCompression compression;
  };

  struct Added {
    wire::Declaration declaration;
    std::vector<KeyCall> calls;  // that set the initial values
  };

  KeyTable(const Rules& rules, Arena& arena)
      : rules_(rules), arena_(&arena), layout_(rules.servers) {}

  // Adds all of `keys`, or none.
  Added add(std::span<const KeyInit> keys);
  // Likewise. They only take their names and numbers here.
  wire::Declaration add_tables(std::span<const wire::Key> tables);
  void check_new(std::span<const KeyInit> keys) const;  // as `add` does
  bool has_dense(const Key& key) const;

  // Calls are refused for keys that are added between these two, which the servers may not know.
  // Returns the number of the first.
  std::uint32_t begin_init();
  void end_init();

  Optimizer optimizer() const;
  void set_optimizer(const Optimizer& optimizer);
  void set_compression(const GradientCompression& compression);

  // Whether a key that is added now, from a device, stays there.
  bool makes_resident() const;

  bool compresses_pushes() const;

  // How values travel, in words that are equal for workers that agree.
  std::string describe_coding() const;

  // It lives as long as the table.
  const KeyInfo& info(std::uint32_t number) const;
  // Throws Error unless the key lives on a device.
  const KeyInfo& resident(const Key& key) const;

  // What the store's calls of these names ask of each key.
  std::vector<KeyCall> pushpull(std::vector<PushPull>&& bucket) const;
  std::vector<KeyCall> pull(std::vector<Pull>&& bucket, int priority) const;
  KeyCall inspect(const Key& key, KeyArray array, MutableTensorView output) const;
  KeyCall overwrite(const Key& key, KeyArray array, TensorView value, UpdateRule rule) const;

 private:
  void require_new(const std::string& name, std::set<std::string>& of_call) const;
  wire::Key declare(const KeyInit& init) const;
  // The key's entry, if the tensors suit it.
  const KeyInfo& find(const Key& key, std::span<const TensorView> values,
                      std::span<const MutableTensorView> outputs) const;
  KeyRequest with_coding(KeyRequest request) const;
  bool compresses() const { return rules_.compression.type != "none"; }
  bool codes_values() const { return compresses() || rules_.wire_type != DType::kFloat32; }

  Rules rules_;
  Arena* arena_;
  mutable std::mutex mutex_;
  ChunkLayout layout_;
  std::map<std::string, KeyInfo> keys_;
  std::vector<const KeyInfo*> by_number_;
  std::size_t first_in_init_ = kMaxKeys;  // by number
  Optimizer optimizer_{.rule = UpdateRule::kAssign};
};

}  // namespace paceline
