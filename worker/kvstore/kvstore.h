#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "common/base/error_types.h"
#include "common/program/checkpoint_options.h"
#include "common/program/member_config.h"
#include "worker/kvstore/accounts.h"
#include "worker/kvstore/reports.h"
#include "worker/kvstore/requests.h"
#include "worker/kvstore/store_type.h"
#include "worker/kvstore/table.h"
#include "worker/kvstore/terms.h"
#include "worker/kvstore/ticket.h"

namespace paceline {

class OuterCalls;
class Telemetry;
struct LocalOptions;
struct LocalTensor;
struct Rows;

struct StoreConfig {
  // Empty: dist_device_sync if `member` names a scheduler, else device.
  std::string type;
  MemberConfig member;
  bool shared_memory = true;  // with servers on this host; false: always TCP
  bool save_model = true;     // the run directory gets a model file
  // For a store with no scheduler: where it writes its results, and whether it prints a log at
  // all. The caller has created the directory.
  std::filesystem::path run_directory;
  DType wire_type = DType::kFloat32;  // of pushed and pulled values, on every path
  GradientCompression compression;
  // These too are for a store with no scheduler. A job's are the scheduler's.
  CheckpointOptions checkpoints;
  bool trace = false;
  std::shared_ptr<Telemetry> telemetry;  // null: no report.html, TensorBoard or Prometheus
  // In a sync job on several hosts, the workers of one host sum their pushes over shared memory, so
  // that a pushpull crosses the network once for each host. Not with --min-workers. The last bits
  // of a result then depend on which workers share a host.
  bool host_reduction = false;
  // In a sync job whose only worker this is, and that no other can join, keys that start on a
  // device are updated there, as in a `device` store. The servers then only save them.
  bool lone_worker_updates = false;
};

// A key-value store of tensors, shared by the workers of a job.
//
// Any thread may call. Pushes and pulls return at once; those of one key take effect in the order
// made. Calls marked "collective" are made by every worker in the same order, and block until all
// have. Those of several threads take turns, and the job fails if the workers' orders then differ.
// A wrong argument throws Error and changes nothing. Once the job has failed, every call and every
// wait throws its cause.
class KVStore {
 public:
  // Finds its job and its wire type in the environment, as the launcher sets it.
  static KVStore create(std::string_view type = "");

  // Blocks until the whole job has joined.
  explicit KVStore(const StoreConfig& config);
  KVStore(KVStore&& other) noexcept;
  KVStore& operator=(KVStore&& other) noexcept;
  // Closes the store, or fails the job if an exception is in flight.
  ~KVStore();

  const StoreType& type() const;
  int rank() const;
  int num_workers() const;        // at the start of the job; see `members`
  int num_local_workers() const;  // with this one's host name, itself included
  int local_rank() const;         // among those
  int num_local_servers() const;
  int num_servers() const;  // zero if it runs alone

  // Whether keys that start on a device will stay there, with their optimizer state.
  bool updates_on_device() const;

  // Zeroed host memory that lives as long as the store. Float32 tensors in it are never copied:
  // servers on this host read and write them in place, and sockets send straight from them.
  std::span<float> allocate(std::size_t count);

  // Collective. Creates keys, once each, with worker 0's values.
  void init(const Key& key, TensorView value);
  void init(std::span<const KeyInit> keys);

  // Collective. Init, and then a pull.
  void broadcast(const Key& key, TensorView value, Outputs outputs);

  // For this worker's later pushes; in sync mode all workers must agree. State such as momentum is
  // kept as keeps_state says. Until this is called, a round's sum replaces the value.
  void set_optimizer(const Optimizer& optimizer);

  // As in MXNet: for this worker's later pushes, and all workers must agree.
  void set_gradient_compression(const GradientCompression& compression);

  // In sync mode a push is done when every worker has pushed the key and the update is applied. A
  // call blocks while 16 earlier ones for its key are unfinished.
  Ticket push(const Key& key, Values values, const PushOptions& options = {});
  Ticket pull(const Key& key, Outputs outputs, int priority = 0);
  Ticket pull_bucket(std::vector<Pull> bucket, int priority = 0);

  // A push and a pull in one round trip.
  Ticket pushpull(const Key& key, Values values, Outputs outputs, const PushOptions& options = {});
  Ticket pushpull_in_place(const Key& key, const Outputs& tensors, const PushOptions& options = {});

  // Several keys as one bucket: tensors that adjoin on their devices are reduced and copied as one.
  Ticket pushpull(std::vector<PushPull> bucket);

  // These throw what `init` or `pushpull` would for its arguments, and do nothing else.
  void check(std::span<const KeyInit> keys) const;
  void check(std::vector<PushPull> bucket) const;

  // Ends a step, whose pushes are then applied or skipped together. Each key is in it at most once,
  // and in sync mode all workers give it the same keys and options. Its pushes cannot be waited for
  // before this call, which returns at once. The ticket is done when the step's fate is known.
  Ticket commit(const WholeStep& step, const CommitOptions& options = {});

  // A pull of any of a key's arrays, in float32 whatever the wire type. It is in no round, so one
  // worker may make it alone. Neither this nor `overwrite` is for a key that lives on a device.
  Ticket inspect(const Key& key, KeyArray array, MutableTensorView output);

  // Sets one of a key's arrays at once, outside any round. Other workers must have no reply for the
  // key on its way. State is set for `rule`. With the values, the key's update count becomes the
  // number of this worker's pushes.
  Ticket overwrite(const Key& key, KeyArray array, TensorView value,
                   UpdateRule rule = UpdateRule::kAssign);

  // In place of those two, for a key that lives on a device. Its arrays stay where they are, and
  // the caller may read and write them, or set the count, while no call on the key is under way.
  ResidentKey resident(const Key& key);
  void set_resident_updates(const Key& key, std::uint64_t updates);

  // Collective. Creates tables, which share the names of keys. A table that the job resumes keeps
  // its saved rows. Rows travel as float32 and straight to the servers, whatever the configuration.
  std::vector<Table> init_tables(std::span<const TableInit> tables);
  Table table(const Key& key) const;
  std::vector<Table> tables() const;  // in the order made

  // The rows that follow this worker's earlier pushes and writes. It makes none.
  std::vector<LookUp> look_up(std::span<const RowRequest> requests,
                              const LookUpOptions& options = {});
  // Each is for another table, and takes part in its round as a push of a key does, but in no
  // WholeStep. A NaN or an infinity is a wrong argument.
  Ticket push_rows(std::span<const RowPush> pushes);

  // As in MXNet, but it waits. Each output holds all rows of a fixed table, and gets zeros in those
  // that `row_ids` lack.
  void row_sparse_pull(const Key& key, const Outputs& outputs, RowIds row_ids);

  // The next calls need no key. They return at once, go ahead of all pushes and pulls, and are over
  // the workers present, in async mode too. All workers make those of one name in the same order,
  // with the same size, type and options, or the job fails. So it does if a worker closes its store
  // while others wait for it. Until the ticket is done, the memory must stay alive and untouched.

  // In place and in rank order, up to 1 MiB. A sum of integers wraps, and a NaN wins any
  // comparison.
  Ticket all_reduce(const std::string& name, std::span<std::int64_t> values,
                    const AllReduceOptions& options = {});
  Ticket all_reduce(const std::string& name, std::span<double> values,
                    const AllReduceOptions& options = {});

  // An all-reduce of any number of rows, each with `width` values. The ids may repeat, and differ
  // between workers. They and the values are copied at once. When the ticket is done, `sum` has
  // every id that any worker gave, in an order that is the same for all. NaN and infinity pass.
  Ticket all_reduce_rows(const std::string& name, std::span<const std::uint64_t> ids,
                         std::span<const float> values, std::size_t width,
                         std::shared_ptr<Rows> sum, bool mean = false);

  // Gives all workers the bytes of the one whose `place` is `root`. They may be of any size, and
  // the servers keep none. If the job goes on without the root, the ticket throws RootLost on all
  // the others or on none, and their buffers may then hold a part of its bytes.
  Ticket broadcast_bytes(const std::string& name, std::span<std::byte> buffer, int root = 0);

  // For one worker alone. Sends `tensors` to the scheduler, one at a time, and returns once they
  // are on its disk. When the job ends well, the latest such file becomes model.safetensors, in
  // place of the keys' values; if that one was left unfinished, the job fails instead. It does
  // nothing in a store that saves no model. The file also gets the tables as they are at the job's
  // end, under their own names unless `tables` gives others.
  void save_model(std::span<const ModelTensor> tensors, std::span<const ModelTable> tables = {});

  // Waits for all of this worker's calls on keys and tables, all-reduces and broadcasts so far.
  // Like every call that does so, it throws Error while a WholeStep has pushes and is not
  // committed.
  void wait_all();

  // Collective. It first waits for this worker's writes to tables, and in async mode for its
  // pushes, so that all are seen after.
  void barrier();

  // The next of the numbers 0, 1, 2..., each of which goes to one worker of the job.
  std::uint64_t lease();

  // Collective. Fails the job if the workers' settings differ.
  void describe(const RunDescription& description);
  void report(const StepReport& report);
  void report(const EpochReport& report);
  void report(const ValidationReport& report);
  void report(const InputReport& report);

  // Where this worker's time goes, and whether it gets on.
  Accounts& accounts();
  Activity& activity() { return accounts().activity(); }

  // A loop that makes the calls below can lose and gain workers, stop at a signal and be resumed.
  // It reports a step only once all its pushes are done: a lost worker's steps count as undone from
  // the first that it has not reported. A loss fails the job all the same if the program exchanges
  // before its first regroup or step, or ends with pushes that no regroup has followed.

  // Before each step. If false, the step has not begun: report the earlier ones, and regroup. In
  // async mode `step` is a batch from `lease_below`.
  [[nodiscard]] bool begin_step(std::uint64_t step);

  // Collective. Waits for this worker's calls and for all workers, and applies the losses, joins
  // and the stop that are pending. A loop may also call it unasked, and should at its start and
  // before it takes anything as complete. `step` is the next; in async mode it is ignored. `state`,
  // up to 1 MiB, is for joiners, who enter by their first call. With `defers_joiners` they wait
  // for a later one, unless the job is short of workers.
  Terms regroup(std::uint64_t step, std::string state = {}, bool defers_joiners = false);

  // Under the latest terms: how many workers take part, and this one's place among them.
  int members() const;
  int place() const;
  int planned_workers() const;  // for whom the global batch is meant
  int min_workers() const;      // zero: the loss of a worker ends the job
  // This worker came to a running job. Until it has entered, collective calls only compare its
  // settings and keys with the job's, and it may not push.
  bool joined_late() const;

  // Async. The lowest free batch below `limit`, which is this worker's until it reports that step
  // or regroups. None may mean "not now", while it still holds others. Leased local steps use
  // this and `start_leases` too. There the store asks ahead, so that no step waits for the
  // scheduler, and `limit` may fall only at a regroup.
  std::optional<std::uint64_t> lease_below(std::uint64_t limit);

  // Async, before the first regroup and lease. The batches to do are `open` and those from `next`.
  void start_leases(std::uint64_t next, std::span<const std::uint64_t> open = {});

  // Async. begin_step then waits until at most `updates` of other workers can land before this
  // one's does. All workers must set it, and pull after each begin_step.
  void set_max_staleness(std::uint64_t updates);

  // Whether the job takes checkpoints, and every how many steps (zero: not by count).
  bool checkpoints() const;
  std::uint64_t checkpoint_steps() const;
  // Whether the user has asked for checkpoints by time, which come as Terms::checkpoint.
  bool checkpoints_asked_by_time() const;

  // Appends `bytes` to a named state of the checkpoint that this worker takes next, for what the
  // program keeps outside the keys. It may be of any size. A name has up to 100 letters, digits,
  // dots, dashes and underscores, and belongs to one worker, so what all have is written by one.
  // The bytes are copied. The call waits for the checkpoint before, and while 256 MiB are unsent.
  // With local steps there is no such limit, since their links are slow.
  void write_state(const std::string& name, std::span<const std::byte> bytes);
  // An option of the job that is in vain unless the program takes checkpoints, or "".
  std::string checkpoint_option() const;

  // Collective, though it waits only for this worker's calls and for the checkpoint before. Saves
  // the store as of `step` steps, with the program's JSON. In async mode it follows a regroup.
  void checkpoint(std::uint64_t step, std::string program_state);

  // Sync, by all workers, between the pushes of two steps. Says that checkpoint(step,
  // program_state) would be right here, with `states` as all that this worker would write. If the
  // job fails while its servers hold a marked step, that is saved, whatever became of the workers.
  // It returns at once, but the next push waits for all calls before it. Up to 1 MiB in all.
  void mark_step(std::uint64_t step, std::string program_state, OwnStates states = {});
  // No marked step is worth saving any more, for this reason, such as "training has diverged".
  void withdraw_marks(const std::string& reason);

  // If the job goes on from a checkpoint, init gives the keys their saved values.
  std::optional<Resumed> resumed() const;
  // Fills `bytes` from that checkpoint's named state, from `offset` on. Any worker may read any.
  void read_state(const std::string& name, std::uint64_t offset, std::span<std::byte> bytes);

  // Has the job stop at its next regroup, after a last checkpoint. Any thread may call these four.
  void request_stop(int signal) noexcept;
  bool stop_requested() const;  // by anybody, as far as this worker has heard
  double stop_timeout() const;  // seconds; zero if the job takes no checkpoints
  bool ended() const;           // for this worker, well or not
  // Blocks until the job is over for this worker, and returns its failure, or "".
  std::string await_end() noexcept;

  // Finishes this worker's pushes and leaves the job, which ends when all have left. A WholeStep
  // that is not committed is skipped.
  void close();

  // Fails the job with `cause`, unless it has ended. Returns once the scheduler knows, or is lost.
  // A job with --min-workers may go on without this worker instead. Any thread may call.
  void abort(const std::string& cause) noexcept;

 private:
  friend class LocalSteps;
  // As `init`, for tensors that lie in `values`. The result lives as long as the store.
  OuterCalls& init_outer(std::span<const LocalTensor> tensors, std::span<float> values,
                         const LocalOptions& options);
  void before_outer_push(const std::string& key);

  struct Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace paceline
