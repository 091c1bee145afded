#pragma once

// A checkpoint with all its values in memory, as only a test would hold one.

#include <algorithm>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "common/protocol/byte_frames.h"
#include "common/protocol/checkpoint_part.h"
#include "common/protocol/chunk_layout.h"
#include "scheduler/checkpoint/checkpoint_format.h"

namespace paceline::test {

struct WholeCheckpoint : CheckpointOutline {
  std::map<ArrayId, std::vector<float>> arrays;  // in the order of memory
  std::map<std::string, std::string> states;

  std::vector<checkpoint_write::Any> writes() const {
    std::vector<checkpoint_write::Any> all{checkpoint_write::Plan{*this}};
    for (const auto& [array, values] : arrays) {
      for (std::uint32_t chunk = 0; chunk * kChunkElements < values.size(); ++chunk) {
        const auto rest = std::span(values).subspan(chunk * kChunkElements);
        all.emplace_back(checkpoint_write::Values{
            array, chunk, copy_payload(rest.first(std::min(rest.size(), kChunkElements)))});
      }
    }
    for (const auto& [name, bytes] : states) {
      all.emplace_back(checkpoint_write::StateBytes{name, 0, bytes.size(),
                                                    to_frames(std::as_bytes(std::span(bytes)))});
    }
    all.emplace_back(checkpoint_write::Finish{*this});
    return all;
  }

  void send_to(CheckpointSink& sink) const {
    for (checkpoint_write::Any& write : writes()) sink.add(std::move(write));
  }
};

// Keeps what it is given, and pretends to be a disk in whatever state a test wants.
struct MemorySink final : CheckpointSink {
  void add(checkpoint_write::Any write) override {
    if (const auto* plan = std::get_if<checkpoint_write::Plan>(&write)) {
      for (const ArrayId& array : arrays_of(plan->outline.keys))
        open.arrays[array].resize(element_count(plan->outline.keys[array.key].layout.shape));
    } else if (const auto* values = std::get_if<checkpoint_write::Values>(&write)) {
      std::ranges::copy(values->values.values,
                        &open.arrays.at(values->array).at(values->chunk * kChunkElements));
      unwritten += values->values.values.size_bytes();
    } else if (const auto* state = std::get_if<checkpoint_write::StateBytes>(&write)) {
      std::string& bytes = open.states[state->name];
      bytes.resize(state->offset + state->bytes);
      copy_from_frames(state->frames,
                       std::as_writable_bytes(std::span(bytes)).subspan(state->offset));
    } else {
      static_cast<CheckpointOutline&>(open) = std::get<checkpoint_write::Finish>(write).outline;
      saved.push_back(std::exchange(open, {}));
    }
  }
  void give_up() override { open = {}; }
  std::optional<std::vector<std::uint64_t>> tables_since() const override { return std::nullopt; }
  bool has_room() const override { return unwritten < room; }
  Seconds stalled_for() const override { return stall; }
  void insist() override { insisted = true; }

  WholeCheckpoint open;
  std::vector<WholeCheckpoint> saved;
  std::uint64_t unwritten = 0;
  std::uint64_t room = ~std::uint64_t{0};
  Seconds stall{0};
  bool insisted = false;
};

}  // namespace paceline::test
