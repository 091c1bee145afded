#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <span>
#include <vector>

#include "common/protocol/packet.h"
#include "scheduler/checkpoint/nonfinite.h"
#include "scheduler/checkpoint/weights_draft.h"
#include "scheduler/export/table_tensors.h"

namespace paceline {

// Reads tables that no longer change from their shards, and knows where each row belongs in the
// model file. First it counts the rows. It holds a few MiB of them at most, and does no I/O.
class RowCollector {
 public:
  struct Request {
    int shard = 0;
    wire::TableRequests message;
  };

  RowCollector(std::vector<ExportedTable> tables, int shards);

  // Once nothing is awaited at the start, their rows are counted, and they may be fitted.
  std::span<ExportedTable> tables() { return tables_; }
  // Then this begins to read them. `offsets` are those of all their tensors, in order.
  void place(std::span<const std::uint64_t> offsets);

  // Without `more`, only what has been asked for before, or is needed to count.
  std::vector<Request> take_requests(bool more);
  // Returns what to write. Throws Error for an answer that does not fit its request.
  std::vector<FilePiece> add(const wire::RowAnswer& answer, std::span<const Payload> frames);
  // What that shard has not answered is asked for again.
  void on_shard_moved(int shard);

  bool awaits_answers() const { return !asked_.empty(); }
  // After `place`.
  bool complete() const { return asked_.empty() && stretches_.empty(); }
  Nonfinite nonfinite() const;

 private:
  struct Place {
    std::uint64_t values = 0;
    std::uint64_t ids = 0;
    NonfiniteCount nonfinite;
    bool trained = false;
  };
  // Rows that follow each other in the file: those of a dense table, or a shard's of a listed one.
  struct Stretch {
    std::size_t table = 0;
    std::uint64_t first = 0;
    std::uint64_t end = 0;
    int shard = 0;
    std::uint64_t first_place = 0;
  };
  // Rows of a dense table, which come from all shards.
  struct Block {
    std::vector<float> values;
    std::size_t awaited = 0;  // answers
  };
  struct Asked {
    Stretch stretch;  // empty for a count
    wire::TableRequests message;
    std::shared_ptr<Block> block;
  };

  wire::TableRequests& ask(const Stretch& stretch, std::shared_ptr<Block> block = nullptr);
  void scan(const Stretch& stretch);
  void fetch_block(Stretch stretch);
  FilePiece piece_of_rows(const Stretch& stretch, std::vector<float> values);

  std::vector<ExportedTable> tables_;
  int shards_;
  std::vector<Place> places_;             // by table
  std::deque<Stretch> stretches_;         // that are not being read
  std::map<std::uint64_t, Asked> asked_;  // by serial
  std::vector<std::uint64_t> unsent_;
  std::uint64_t serial_ = 0;
  int open_pieces_ = 0;  // blocks and scans
};

}  // namespace paceline
