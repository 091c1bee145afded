#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <utility>

#include "common/base/clock.h"
#include "proto/control.pb.h"

namespace paceline {

// One shard's part of a table.
struct TableSize {
  std::string name;
  wire::Table spec;
  double share = 1;  // of the table
  std::uint64_t rows = 0;
  std::uint64_t bytes = 0;
  bool pushed = true;  // by a worker, to this server
  bool backup = false;
};

// Decides when a server's growing tables leave so little memory that the job must stop, while there
// is still room for its last steps and for a checkpoint. Tables that do not grow, or that take less
// than is free, never stop a job. It touches no file or clock.
class TableMemoryWatch {
 public:
  // `sharers` servers draw on the same memory, and their tables grow alike. `available` tells what
  // is free, and is asked the more often the less that is.
  TableMemoryWatch(int sharers, std::function<std::uint64_t()> available)
      : sharers_(sharers), available_(std::move(available)) {}

  // Whether it is time for `review`.
  bool due(Time now) const;

  // Gives a shortage at most once, and at most once more when memory is exhausted.
  std::optional<wire::MemoryShortage> review(std::span<const TableSize> tables, Time now);

 private:
  struct Mark {
    Time time;
    double bytes = 0;  // of all sharers' tables
  };
  enum class Stage : std::uint8_t { kWell, kShort, kExhausted };

  double sharers_;
  std::function<std::uint64_t()> available_;
  Stage stage_ = Stage::kWell;
  Mark reviewed_;
  Mark measured_;  // when `free_` was
  double free_ = 0;
  Mark recent_;  // these two follow each other by a second or more
  Mark earlier_;
  bool training_ = false;  // at the last review
};

}  // namespace paceline
