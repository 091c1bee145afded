#pragma once

#include <cstdint>
#include <map>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <vector>

#include "proto/accounts.pb.h"
#include "proto/keys.pb.h"

namespace paceline {

// What a job's tables hold, and their traffic in this attempt, over all shards and failovers.
class TableTotals {
 public:
  void declare(std::uint32_t number, const wire::Key& key) { tables_[number].key = key; }
  // `sender` tells the server from all others that the job has had.
  void add(const std::string& sender,
           const google::protobuf::RepeatedPtrField<wire::TableAccount>& accounts);
  void count_step() { ++steps_; }

  bool empty() const { return tables_.empty(); }
  bool contains(std::uint32_t key) const { return tables_.contains(key); }
  std::uint64_t most_updates() const;

  nlohmann::ordered_json to_json() const;
  // For the end of the log: of many tables, only the largest.
  std::vector<std::string> log_lines() const;

 private:
  struct Part {
    wire::TableAccount totals;
    std::map<std::string, wire::TableAccount> last;  // by sender
  };
  struct Table {
    wire::Key key;
    std::map<std::uint32_t, Part> shards;

    wire::TableAccount sum() const;
  };

  // For a program that reports none, the updates of its tables.
  double steps() const { return static_cast<double>(steps_ > 0 ? steps_ : most_updates()); }

  std::map<std::uint32_t, Table> tables_;  // by the number of the key
  std::uint64_t steps_ = 0;
};

}  // namespace paceline
