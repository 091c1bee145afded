#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "common/base/random.h"
#include "tests/simulation/elastic_job.h"
#include "worker/kvstore/exchange/collective_client.h"

namespace paceline::test {

// One worker's all-reduces and broadcasts, around the real CollectiveClient. On each occasion it
// starts them all at once, in an order of its own.
class CollectiveScript {
 public:
  CollectiveScript(int servers, bool with_backups) : client(servers, with_backups) {}

  // `occasion` is the same on all workers, and so is `large`. The last one is over.
  void start(const std::string& occasion, int rank, const wire::Terms& terms, bool large,
             Random& random) {
    occasion_ = occasion;
    ranks_ = std::int64_t{1} << rank;
    highest_ = rank;
    sum_ = addend_of(rank);
    root_lost_ = false;
    const bool is_root = terms.place() == 0;
    bytes_.resize(large ? kMostOpeningBytes + 3 : 3);
    for (std::uint64_t piece = 1; piece <= count_pieces(bytes_.size()); ++piece) {
      const Extent extent = piece_extent(bytes_.size(), piece);
      std::memset(&bytes_[extent.offset], is_root ? mark_of(rank, piece) : 0, extent.count);
    }
    started[occasion] = {rank, is_root, large ? kManyRowIds : kFewRowIds};
    std::array order{0, 1, 2, 3};
    for (std::size_t i = 1; i < order.size(); ++i) std::swap(order[i], order[random.below(i + 1)]);
    for (const int which : order) {
      if (which == 0) {
        begin("integers", wire::Collective::SUM, std::as_writable_bytes(std::span(&ranks_, 1)));
        begin("integers", wire::Collective::MAX, std::as_writable_bytes(std::span(&highest_, 1)));
      } else if (which == 1) {
        begin("floats", wire::Collective::SUM, std::as_writable_bytes(std::span(&sum_, 1)));
      } else if (which == 2) {
        begin_rows(started[occasion]);
      } else {
        begin("bytes", wire::Collective::BROADCAST, bytes_, is_root);
      }
    }
  }

  void receive(int server, const Packet<wire::ToWorker>& packet) {
    const auto finished = client.receive(server, packet);
    if (!finished) return;
    root_lost_ = root_lost_ || finished->root_lost;
    if (--unfinished_ > 0) return;
    results[occasion_] = {ranks_, highest_, sum_, root_lost_ ? kRootLost : find_root()};
    for (std::size_t row = 0; row < rows_->ids.size(); ++row) {
      results[occasion_].rows[rows_->ids[row]] = static_cast<std::int64_t>(rows_->values[row]);
    }
  }

  bool idle() const { return unfinished_ == 0; }

  CollectiveClient client;
  std::map<std::string, CollectivePart> started;
  std::map<std::string, CollectiveResult> results;

 private:
  static int mark_of(int rank, std::uint64_t piece) { return 16 * rank + static_cast<int>(piece); }

  void begin(const std::string& name, wire::Collective::Kind kind, std::span<std::byte> buffer,
             bool from_root = false) {
    wire::Collective call;
    call.set_name(name);
    call.set_kind(kind);
    call.set_floats(name == "floats");
    call.set_from_root(from_root);
    client.start(call, buffer);
    ++unfinished_;
  }

  // Two rows fill a round.
  void begin_rows(const CollectivePart& part) {
    std::vector<std::uint64_t> ids;
    for (std::uint64_t id = 0; id < part.row_ids; ++id) {
      if (gives_row(part.rank, id)) ids.push_back(id);
    }
    const std::vector<float> bits(ids.size(), static_cast<float>(1 << part.rank));
    wire::Collective call;
    call.set_name("rows");
    call.set_kind(wire::Collective::ROW_SUM);
    call.mutable_rows()->set_width(1);
    client.start(call, RowsToSum{std::make_shared<const Rows>(coalesce(ids, bits, 1)), rows_, 24});
    ++unfinished_;
  }

  int find_root() const {
    const int rank = static_cast<int>(bytes_.front()) / 16;
    for (std::uint64_t piece = 1; piece <= count_pieces(bytes_.size()); ++piece) {
      const auto [offset, count] = piece_extent(bytes_.size(), piece);
      const auto mark = static_cast<std::byte>(mark_of(rank, piece));
      if (bytes_[offset] != mark || bytes_[offset + count - 1] != mark) return kGarbled;
    }
    return rank;
  }

  std::string occasion_;
  std::int64_t ranks_ = 0;
  std::int64_t highest_ = 0;
  double sum_ = 0;
  std::vector<std::byte> bytes_;
  std::shared_ptr<Rows> rows_ = std::make_shared<Rows>();
  bool root_lost_ = false;
  int unfinished_ = 0;
};

}  // namespace paceline::test
