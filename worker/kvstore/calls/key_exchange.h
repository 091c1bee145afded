#pragma once

#include <cstddef>
#include <functional>
#include <span>

#include "worker/kvstore/calls/job_connection.h"

namespace paceline {

// A store's keys, their host memory, and the pipeline that exchanges them. Any thread may call.
class KeyExchange {
 public:
  // Connects `job`, which must outlive this, and disconnects it at the end.
  KeyExchange(const StoreConfig& config, JobConnection& job);
  KeyExchange(const KeyExchange&) = delete;
  KeyExchange& operator=(const KeyExchange&) = delete;
  ~KeyExchange() { job_->disconnect(); }

  KeyTable& keys() { return keys_; }
  Pipeline& pipeline() { return pipeline_; }

  // As in KVStore.
  std::span<float> allocate(std::size_t count);
  // Returns the number of the first key. `coding` says how the values travel, if not as the
  // store's.
  std::uint32_t init(std::span<const KeyInit> inits, const std::string& coding = {});

  // Called between an init's two barriers, with the number of its first key.
  using Initialiser = std::function<void(std::uint32_t first, bool initialises)>;
  void init_tables(std::span<const wire::Key> tables, const Initialiser& initialise);

 private:
  void agree_on(const wire::Barrier& declared, const std::function<void(bool)>& initialise);

  JobConnection* job_;
  Arena arena_;
  KeyTable keys_;
  Pipeline pipeline_;
};

}  // namespace paceline
