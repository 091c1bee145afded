#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "common/base/file_descriptor.h"
#include "scheduler/checkpoint/nonfinite.h"
#include "scheduler/checkpoint/outline.h"
#include "scheduler/checkpoint/tables/table_draft.h"

namespace paceline {

// Writes the files of one checkpoint as its values come, in any order, with memory for a few MiB or
// for two blocks of a reordered tensor. Calls throw Error, and may be repeated after a SystemError.
class CheckpointDraft {
 public:
  // `folder` is empty, and may be moved later. `on_progress` is called for each MiB or so, and may
  // throw.
  explicit CheckpointDraft(
      const std::filesystem::path& folder, std::function<void()> on_progress = [] {});

  void write(const checkpoint_write::Plan& plan);
  void write(const checkpoint_write::Values& values);
  void write(const checkpoint_write::StateBytes& state);
  void write(const checkpoint_write::TablePlan& plan);
  void write(const checkpoint_write::TableField& field);
  // Syncs the files, and lists them in the manifest.
  void write(const checkpoint_write::Finish& finish);

  // After a Plan with tables.
  TableDraft& tables() { return tables_.value(); }

  // Of the values so far, for keys that have had these updates.
  Nonfinite nonfinite(const CheckpointOutline& outline) const;
  // These two are for when it is finished. The bytes are those written, and not those linked.
  std::uint64_t bytes() const { return bytes_; }
  const std::optional<TableChain>& chain() const { return chain_; }

 private:
  struct File {
    std::string name;
    FileDescriptor descriptor;
    std::uint64_t size = 0;
    std::uint32_t byte_sum = 0;  // of all that it should hold, in whatever order
    bool write_failed = false;
  };
  struct Place {
    File* file = nullptr;
    std::uint64_t offset = 0;
  };

  File& open(const std::string& name);
  void plan_file(const std::string& name, const CheckpointOutline& outline);
  void reserve(File& file, const SafetensorsPlan& plan) const;
  void put(File& file, std::uint64_t offset, std::span<const std::byte> bytes) const;
  void put_once(File& file, std::uint64_t offset, std::span<const std::byte> bytes) const;
  void put_text(const std::string& name, const std::string& text);
  void get(const File& file, std::uint64_t offset, std::span<std::byte> bytes) const;
  Checksum seal(const File& file) const;
  std::string path_of(const File& file) const { return path_ / file.name; }

  std::filesystem::path path_;  // for messages
  FileDescriptor folder_;
  std::function<void()> on_progress_;
  std::map<std::string, File> files_;
  std::map<ArrayId, Place> arrays_;
  std::map<std::size_t, Place> counters_;  // by key, until they are written
  std::vector<NonfiniteCount> weights_;    // likewise
  std::vector<bool> finite_state_;         // likewise
  std::optional<TableDraft> tables_;
  std::optional<TableChain> chain_;
  std::map<std::string, Checksum> sealed_;
  bool reordered_ = false;
  std::uint64_t bytes_ = 0;
};

}  // namespace paceline
