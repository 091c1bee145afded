#pragma once

// A change to a table travels in pieces, from a worker to a shard and from there to its backups.

#include <cstddef>
#include <memory>
#include <optional>
#include <span>

#include "common/protocol/packet.h"
#include "common/table/rows.h"
#include "proto/tables.pb.h"

namespace paceline {

// Cuts a change into pieces, whose frames borrow the values.
class ChangeCutter {
 public:
  // `rows` lie in `owner`.
  ChangeCutter(wire::RowChange terms, RowsView rows, std::shared_ptr<const void> owner)
      : terms_(std::move(terms)), rest_(rows), owner_(std::move(owner)) {}

  // There is at least one. The last lacks `more`, and no call follows it.
  Packet<wire::RowChange> next();

 private:
  wire::RowChange terms_;
  RowsView rest_;
  std::shared_ptr<const void> owner_;
};

struct WholeChange {
  wire::RowChange terms;  // without ids
  Rows rows;
};

class ChangeAssembly {
 public:
  // Takes the piece's frame from the front of `frames`, and returns the change that it ends. Throws
  // Error if the frame is missing.
  std::optional<WholeChange> add(const wire::RowChange& piece, std::span<const Payload>& frames);

 private:
  Rows rows_;
};

}  // namespace paceline
