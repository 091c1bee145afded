#include "scheduler/checkpoint/checkpoint_writer.h"

#include <atomic>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <optional>
#include <utility>

#include "common/base/error.h"
#include "common/base/signal_free_thread.h"
#include "common/protocol/checkpoint_part.h"
#include "common/run/checkpoint_folder.h"
#include "common/run/run_directory.h"
#include "scheduler/checkpoint/checkpoint_draft.h"

namespace paceline {
namespace {

constexpr Seconds kTidyingUp{0.5};
// Workers leave within this time of their last checkpoint.
constexpr Seconds kTimeToProveLast{1};
constexpr std::uint64_t kMostUnwrittenBytes = std::uint64_t{16} << 20;  // of one checkpoint
constexpr std::uint64_t kMostWaitingBytes = std::uint64_t{64} << 20;

std::uint64_t memory_of(const checkpoint_write::Any& write) {
  if (const auto* values = std::get_if<checkpoint_write::Values>(&write))
    return values->values.values.size_bytes();
  if (const auto* field = std::get_if<checkpoint_write::TableField>(&write))
    return bytes_in(field->frames);
  const auto* state = std::get_if<checkpoint_write::StateBytes>(&write);
  return state != nullptr ? bytes_in(state->frames) : 0;
}

}  // namespace

// What the two threads share.
struct CheckpointWriter::Queue {
  struct Entry {
    std::deque<checkpoint_write::Any> writes;
    std::uint64_t bytes = 0;
    bool whole = false;
    std::atomic<bool> given_up = false;
    bool overtaken = false;
    bool has_tables = false;
    std::optional<std::vector<std::uint64_t>> tables_since;
  };

  // Waits for it. Nothing if the checkpoint is over.
  std::optional<checkpoint_write::Any> next_of(Entry& entry) {
    std::unique_lock lock(mutex);
    busy = false;
    changed.wait(lock, [&] { return entry.given_up || entry.whole || !entry.writes.empty(); });
    busy = true;
    progress = Clock::now();
    if (entry.given_up || entry.writes.empty()) return std::nullopt;
    checkpoint_write::Any write = std::move(entry.writes.front());
    entry.writes.pop_front();
    const std::uint64_t before = std::exchange(entry.bytes, entry.bytes - memory_of(write));
    if (before > kMostUnwrittenBytes / 2 && entry.bytes <= kMostUnwrittenBytes / 2)
      wakeup->signal();
    return write;
  }

  void tell_since(Entry& entry, std::vector<std::uint64_t> since) {
    const std::lock_guard lock(mutex);
    entry.tables_since = std::move(since);
    wakeup->signal();
  }

  // Whether the job ends with this checkpoint, which may take a moment to show.
  bool is_last(const Entry& entry) {
    std::unique_lock lock(mutex);
    const auto outdated = [&] { return entry.given_up || entries.back().get() != &entry; };
    changed.wait_for(lock, kTimeToProveLast, [&] { return ending || outdated(); });
    return ending && !outdated();
  }

  void drop_surplus() {
    std::uint64_t bytes = 0;
    // The first is being written, or about to be.
    for (std::size_t place = entries.size() - 1; place > 0; --place) {
      bytes += entries[place]->bytes;
      const std::size_t newer = entries.size() - 1 - place;
      if (newer == 0 || (bytes <= kMostWaitingBytes && std::cmp_less(newer, keep))) continue;
      entries.erase(entries.begin() + static_cast<std::ptrdiff_t>(place));
      skipped = true;
    }
  }

  const int keep;
  const std::shared_ptr<Wakeup> wakeup;
  std::mutex mutex;
  std::condition_variable changed;
  std::deque<std::shared_ptr<Entry>> entries;  // the oldest first
  std::shared_ptr<Entry> open;                 // the one that takes writes
  std::vector<Outcome> outcomes;
  std::atomic<Time> progress;
  std::atomic<bool> hurried = false;
  bool busy = false;  // with the disk
  bool ending = false;
  bool skipped = false;
  bool abandoned = false;
};

// The thread's side.
class CheckpointWriter::Publisher {
 public:
  Publisher(std::shared_ptr<Queue> queue, std::shared_ptr<RunDisk> disk,
            const CheckpointOptions& options, std::uint64_t infinities,
            std::optional<TableChain> chain)
      : queue_(std::move(queue)),
        disk_(std::move(disk)),
        spared_(options.keep.value_or(0) - 1),
        infinities_(infinities),
        chain_(std::move(chain)) {}

  void run() {
    Queue& queue = *queue_;
    std::unique_lock lock(queue.mutex);
    for (;;) {
      queue.changed.wait(lock, [&] { return queue.abandoned || !queue.entries.empty(); });
      if (queue.entries.empty()) return;
      const std::shared_ptr<Queue::Entry> entry = queue.entries.front();
      lock.unlock();
      Outcome outcome = publish(*entry);
      lock.lock();
      outcome.overtaken = entry->overtaken;
      outcome.given_up = entry->given_up && outcome.path.empty();
      if (!outcome.given_up || !outcome.removed.empty())
        queue.outcomes.push_back(std::move(outcome));
      queue.entries.pop_front();
      queue.busy = false;
      queue.changed.notify_all();
    }
  }

 private:
  Outcome publish(Queue::Entry& entry) {
    Outcome outcome;
    std::optional<CheckpointDraft> draft;
    while (const std::optional<checkpoint_write::Any> write = queue_->next_of(entry)) {
      const auto* finish = std::get_if<checkpoint_write::Finish>(&*write);
      if (finish != nullptr) outcome.step = finish->outline.step;
      const auto* plan = std::get_if<checkpoint_write::Plan>(&*write);
      std::vector<std::uint64_t> since(plan != nullptr ? plan->outline.tables.size() : 0);
      try {
        if (outcome.error.empty()) {
          if (!draft) begin(entry, draft, outcome);
          apply(*write, entry, *draft, outcome);
          if (!since.empty()) build_on_chain(plan->outline.tables, *draft, since);
          if (finish != nullptr) name(entry, draft, outcome);
        }
      } catch (const std::exception& error) {
        outcome.error = explain(error);
        discard(draft);
      }
      // The shards wait for this, even if their rows are now of no use.
      if (!since.empty()) queue_->tell_since(entry, std::move(since));
    }
    if (draft) discard(draft);
    return outcome;
  }

  void apply(const checkpoint_write::Any& write, Queue::Entry& entry, CheckpointDraft& draft,
             Outcome& outcome) {
    if (const auto* finish = std::get_if<checkpoint_write::Finish>(&write))
      judge(draft.nonfinite(finish->outline), entry, outcome);
    if (const auto* tables = std::get_if<checkpoint_write::TablePlan>(&write)) {
      persist(entry, [&](const std::filesystem::path& run) {
        make_room(CheckpointFolder(run), tables->bytes, outcome);
      });
    }
    const auto pass_on = [&](const auto& what) { draft.write(what); };
    // The draft follows its folder by itself, so the directory is sought only after a failure.
    try {
      std::visit(pass_on, write);
    } catch (const Error& error) {
      if (!may_pass(error)) throw;
      persist(entry, [&](const auto& /*run*/) { std::visit(pass_on, write); });
    }
  }

  // Only this thread publishes and removes checkpoints, so the last that it has published is still
  // there, and the links are made before any row travels.
  void build_on_chain(const std::vector<ManifestTable>& tables, CheckpointDraft& draft,
                      std::vector<std::uint64_t>& since) {
    if (!chain_) return;
    const std::filesystem::path run = disk_->location().follow();
    const CheckpointFolder folder(run);
    const std::uint64_t free_bytes = folder.free_bytes();
    const std::uint64_t room = std::max(free_bytes, free_bytes + folder.room_of_oldest(spared_));
    if (chain_->should_end(tables, room, queue_->hurried)) return;
    since =
        draft.tables().build_on(*chain_, run / kCheckpointFolder / chain_->checkpoint.filename());
  }

  void name(const Queue::Entry& entry, std::optional<CheckpointDraft>& draft, Outcome& outcome) {
    outcome.bytes = draft->bytes();
    std::optional<TableChain> chain = draft->chain();
    draft.reset();
    persist(entry, [&](const std::filesystem::path& run) {
      if (entry.given_up) fail("it was abandoned");
      outcome.path = CheckpointFolder(run).publish_draft(outcome.step);
    });
    chain_ = std::move(chain);
    if (chain_) {
      chain_->checkpoint = outcome.path;
      outcome.shared_bytes = chain_->bytes() - chain_->files.back().checksum.bytes;
    }
    disk_->attempt([&](const std::filesystem::path& run) {
      CheckpointFolder(run).rotate(outcome.path, queue_->keep);
    });
  }

  void begin(Queue::Entry& entry, std::optional<CheckpointDraft>& draft, Outcome& outcome) {
    persist(entry, [&](const std::filesystem::path& run) {
      const CheckpointFolder folder(run);
      make_room(folder, folder.room_of_newest(), outcome);
      draft.emplace(folder.make_draft(), [this, &entry] {
        queue_->progress = Clock::now();
        if (entry.given_up) fail("it was abandoned");
      });
    });
  }

  void make_room(const CheckpointFolder& folder, std::uint64_t needed, Outcome& outcome) const {
    const std::uint64_t free_bytes = folder.free_bytes();
    if (free_bytes >= needed) return;
    for (const auto& old : folder.make_room(free_bytes, needed, count_spared(folder)))
      outcome.removed.push_back(old);
  }

  // The newest may have been damaged since it was written, and the one before is then all there is.
  int count_spared(const CheckpointFolder& folder) const {
    const std::vector<std::filesystem::path> kept = folder.list();
    if (kept.size() < 2) return spared_;
    int count = 1;
    for (; count < std::ssize(kept); ++count) {
      try {
        verify_checkpoint(kept[count - 1]);
        break;
      } catch (const Error&) {
        continue;
      }
    }
    return std::max(count, spared_);
  }

  // A run that has diverged, or may have, must not push its sound checkpoints out.
  void judge(const Nonfinite& found, Queue::Entry& entry, Outcome& outcome) {
    if (!found.fault.empty()) throw Error(found.fault);
    persist(entry, [&](const std::filesystem::path& run) {
      const CheckpointFolder folder(run);
      if (found.infinities > infinities_) outcome.pinned = folder.pin_newest();
      if (found.infinities == 0) folder.unpin();
    });
    infinities_ = found.infinities;
  }

  // Only the last checkpoint waits for a disk that is full or away.
  void persist(const Queue::Entry& entry, const RunDisk::Write& write) {
    try {
      return disk_->attempt(write);
    } catch (const std::runtime_error& error) {
      if (!may_pass(error) || !queue_->is_last(entry)) throw;
    }
    disk_->insist("the last checkpoint", write, [&] { return !entry.given_up; });
  }

  void discard(std::optional<CheckpointDraft>& draft) {
    draft.reset();
    CheckpointFolder(disk_->location().follow()).discard_draft();
  }

  const std::shared_ptr<Queue> queue_;
  const std::shared_ptr<RunDisk> disk_;
  const int spared_;                 // on a full disk
  std::uint64_t infinities_;         // in the last checkpoint
  std::optional<TableChain> chain_;  // likewise
};

CheckpointWriter::CheckpointWriter(std::shared_ptr<RunDisk> disk, const CheckpointOptions& options,
                                   std::uint64_t infinities, std::shared_ptr<Wakeup> wakeup,
                                   std::optional<TableChain> chain)
    : queue_(new Queue{options.keep.value_or(kUsuallyKept), std::move(wakeup)}),
      publisher_(std::make_shared<Publisher>(queue_, std::move(disk), options, infinities,
                                             std::move(chain))) {}

CheckpointWriter::~CheckpointWriter() {
  if (!thread_.joinable()) return;
  abandon();
  if (await(kTidyingUp)) {
    thread_.join();
  } else {
    thread_.detach();
  }
}

void CheckpointWriter::add(checkpoint_write::Any write) {
  if (!thread_.joinable())
    thread_ = signal_free_thread([publisher = publisher_] { publisher->run(); });
  Queue& queue = *queue_;
  const std::lock_guard lock(queue.mutex);
  if (queue.abandoned) return;
  if (!queue.open) queue.open = queue.entries.emplace_back(std::make_shared<Queue::Entry>());
  Queue::Entry& entry = *queue.open;
  entry.whole = std::holds_alternative<checkpoint_write::Finish>(write);
  if (const auto* plan = std::get_if<checkpoint_write::Plan>(&write))
    entry.has_tables = !plan->outline.tables.empty();
  entry.bytes += memory_of(write);
  entry.writes.push_back(std::move(write));
  if (entry.whole) {
    queue.open.reset();
    queue.drop_surplus();
  }
  queue.changed.notify_all();
}

void CheckpointWriter::give_up() {
  Queue& queue = *queue_;
  const std::lock_guard lock(queue.mutex);
  for (const auto& entry : queue.entries) entry->overtaken = true;
  for (Outcome& outcome : queue.outcomes) outcome.overtaken = true;
  const std::shared_ptr<Queue::Entry> entry = std::exchange(queue.open, nullptr);
  if (!entry) return;
  entry->given_up = true;
  entry->writes.clear();
  if (queue.entries.size() > 1) queue.entries.pop_back();
  queue.changed.notify_all();
}

std::optional<std::vector<std::uint64_t>> CheckpointWriter::tables_since() const {
  const std::lock_guard lock(queue_->mutex);
  return queue_->open ? queue_->open->tables_since : std::nullopt;
}

bool CheckpointWriter::has_room() const {
  const std::lock_guard lock(queue_->mutex);
  const Queue::Entry* entry = queue_->open.get();
  if (entry == nullptr) return true;
  return entry->bytes < kMostUnwrittenBytes && (!entry->has_tables || entry->tables_since);
}

Seconds CheckpointWriter::stalled_for() const {
  const std::lock_guard lock(queue_->mutex);
  return queue_->busy ? Clock::now() - queue_->progress.load() : Seconds(0);
}

void CheckpointWriter::hurry() { queue_->hurried = true; }

Time CheckpointWriter::last_progress() const { return queue_->progress; }

void CheckpointWriter::insist() {
  const std::lock_guard lock(queue_->mutex);
  if (!std::exchange(queue_->ending, true)) queue_->changed.notify_all();
}

bool CheckpointWriter::has_skipped() const {
  const std::lock_guard lock(queue_->mutex);
  return queue_->skipped;
}

bool CheckpointWriter::await(Seconds timeout) {
  std::unique_lock lock(queue_->mutex);
  return queue_->changed.wait_for(lock, timeout, [&] { return queue_->entries.empty(); });
}

void CheckpointWriter::abandon() {
  Queue& queue = *queue_;
  const std::lock_guard lock(queue.mutex);
  queue.abandoned = true;
  queue.open.reset();
  if (!queue.entries.empty()) {
    queue.entries.resize(1);
    queue.entries.front()->given_up = true;
  }
  queue.changed.notify_all();
}

std::vector<CheckpointWriter::Outcome> CheckpointWriter::take_outcomes() {
  const std::lock_guard lock(queue_->mutex);
  return std::exchange(queue_->outcomes, {});
}

}  // namespace paceline
