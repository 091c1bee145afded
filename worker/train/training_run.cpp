#include "worker/train/training_run.h"

#include <algorithm>
#include <memory>
#include <random>
#include <utility>

#include "common/base/error.h"
#include "common/base/mapping.h"
#include "common/files/host_resources.h"
#include "common/files/patient_reads.h"
#include "common/program/job_news.h"
#include "worker/nn/initializer.h"
#include "worker/train/loop/loader_timing.h"
#include "worker/train/loop/local_training.h"
#include "worker/train/loop/trainer.h"
#include "worker/train/model/memory_check.h"
#include "worker/train/run_description.h"
#include "worker/train/weights/epoch_files.h"
#include "worker/train/weights/initial_weights.h"
#include "worker/train/weights/provenance.h"

namespace paceline {
namespace {

// The launcher's name for a job is the same after each restart.
std::string new_run_name() {
  std::random_device random;
  const std::string launched = environment_variable("TORCHELASTIC_RUN_ID");
  return launched.empty() ? fmt::format("{:08x}{:08x}", random(), random()) : launched;
}

// Its members outlive a failure, so that the store can let go of them before they are freed.
class TrainingRun {
 public:
  TrainingRun(const Flags& flags, KVStore& store) : flags_(flags), store_(store) {}

  void run(const DeviceSource& make_devices) {
    const Activity::Doing doing(store_.activity(), "setting up");
    if (store_.resumed()) saved_ = decode_program_state(store_.resumed()->program_state);
    inherited_ = saved_ ? saved_->inheritance : share_inheritance(flags_, store_);
    const RunContext context = open_data();
    settings_ = choose_settings(flags_, context);
    const ProgramState start = starting_state();
    inputs_->check(settings_);
    if (flags_.test_io) return time_loader(flags_, settings_, *inputs_, store_);
    graph_ = build_network(settings_.network);
    const std::uint64_t available = available_memory();
    require_room(graph_, flags_, settings_, context, inputs_->memory_needed(settings_), available);
    const std::vector<Device*> devices = make_devices(settings_.compute_threads);
    require_device_room(graph_, flags_, settings_, context, devices);
    if (balances()) {
      settings_.most_batch =
          largest_batch(graph_, flags_, settings_, context, inputs_->memory_needed(settings_),
                        inputs_->memory_per_sample(settings_), available, devices);
    }
    // A barrier too, so no worker takes memory before all have seen how much is free.
    RunDescription description =
        describe_run(flags_, settings_, graph_, store_, *inputs_, inherited_, devices);
    description.total_steps = start.position.last_step(settings_.plan);
    const EpochFiles files(flags_.model_prefix, flags_.save_period.value_or(1), graph_,
                           description.model_json);
    require_room_for(files, start);
    store_.describe(description);

    std::vector<std::string> addresses;
    for (const Device* device : devices) addresses.push_back(device->pci_address());
    std::erase(addresses, "");
    const Feeds feeds = inputs_->make_feeds(settings_, devices.front(), addresses);
    if (settings_.local_steps) own_store_ = make_own_store();
    make_model(devices);
    initialize_weights();
    sharing_ = own_store_ ? std::make_unique<LocalTraining>(settings_, *model_, *own_store_, store_)
                          : std::make_unique<WeightSharing>();
    if (balances()) balancing_ = std::make_unique<Balancing>(flags_, settings_, graph_, store_);
    Trainer(flags_, settings_, feeds, *model_, store_, *sharing_, files, start, balancing_.get())
        .run();
    // Saving the weights needs memory of its own.
    sharing_.reset();
    model_.reset();
    own_store_.reset();
    store_.close();
  }

  // Fails the job, and returns once the stores have let go of the model.
  void fail_with(const std::exception& error) {
    abandon(store_, error);
    if (own_store_) abandon(*own_store_, error);
  }

 private:
  bool balances() const {
    return flags_.balance && settings_.plan.steps() > 0 &&
           (store_.planned_workers() > 1 || store_.min_workers() > 0);
  }

  // What a GPU's library needs for a larger batch shows only when its layers are prepared.
  void make_model(std::span<Device* const> devices) {
    KVStore& store = own_store_ ? *own_store_ : store_;
    try {
      model_ = std::make_unique<Model>(graph_, flags_, settings_, devices, store);
    } catch (const Error& error) {
      if (settings_.most_batch == settings_.batch || devices.front()->shares_host_memory()) throw;
      settings_.most_batch = settings_.batch;
      model_ = std::make_unique<Model>(graph_, flags_, settings_, devices, store);
      store_.report(InputReport{
          .warnings = {fmt::format("worker {} takes no larger share than --batch-size: {}",
                                   store_.rank(), error.what())}});
    }
  }

  RunContext open_data() {
    const Activity::Doing doing(store_.activity(), "opening its data");
    RunContext found{.workers = store_.planned_workers(),
                     .local_workers = store_.num_local_workers(),
                     .async = store_.type().async,
                     .elastic = store_.min_workers() > 0,
                     .alone = store_.num_servers() == 0,
                     .reduces_on_device = store_.type().reduces_on_device,
                     .updates_on_device = store_.updates_on_device(),
                     .cores = available_cores(),
                     .inheritance = inherited_,
                     .resumed = saved_.has_value()};
    inputs_ = std::make_unique<Inputs>(flags_, inherited_,
                                       saved_ ? saved_->identity.labels : std::nullopt, store_);
    inputs_->add_to(found);
    if (saved_) {
      // A step of all workers and a step of one have nothing to do with each other.
      if (saved_->leases_steps == leases_steps(flags_, found))
        found.global_batch = saved_->global_batch;
      found.warmup_epochs = saved_->warmup_epochs;
      found.dtype = saved_->dtype;
    }
    return found;
  }

  ProgramState starting_state() const {
    const StepPlan& plan = settings_.plan;
    ProgramState state{
        .identity = {flags_.seed, store_.type().async, plan.samples, inputs_->label_fingerprint(),
                     flags_.paced_rate.has_value(), inputs_->image_fingerprint()},
        .inheritance = inherited_,
        .recipe = recipe_of(flags_, settings_)};
    if (saved_) {
      const ProgramState now = std::exchange(state, *saved_);
      // A run that only validates needs no position.
      if (plan.steps() > 0) {
        require_same_run(*saved_, now, flags_.allow_changes);
        state.identity = now.identity;
        state.recipe = now.recipe;
      }
    } else if (flags_.load_epoch.value_or(0) > 0) {
      state.position = {.epoch = *flags_.load_epoch - 1, .cursor = plan.samples};
      state.phase = Phase::kValidated;
    }
    state.global_batch = plan.batch;
    state.leases_steps = settings_.leases_steps;
    state.warmup_epochs = settings_.schedule.warmup_epochs;
    state.dtype = flags_.dtype;
    if (state.run.empty() && !flags_.model_prefix.empty()) state.run = new_run_name();
    return state;
  }

  void require_room_for(const EpochFiles& files, const ProgramState& start) const {
    const StepPlan& plan = settings_.plan;
    if (store_.rank() != 0 || store_.joined_late() || start.position.ends_run(plan)) return;
    const bool saved_this_epoch =
        start.phase != Phase::kTraining && start.position.ends_epoch(plan);
    // A user may give two launches one name.
    const bool has_past = (saved_ && !saved_->run.empty()) || is_restarted();
    files.require_room(start.position.epoch + (saved_this_epoch ? 2 : 1), plan.end_epoch,
                       has_past ? start.run : "");
  }

  void initialize_weights() {
    const bool afresh = !store_.joined_late() && !saved_;
    // With local steps, weights that a worker can make itself need not cross a slow link.
    const bool makes = afresh && (store_.rank() == 0 || (own_store_ && inherited_.file.empty()));
    if (!makes && !own_store_) return model_->initialize({});
    const Mapping memory = Mapping::anonymous(graph_.parameter_floats() * sizeof(float));
    const std::span flat(reinterpret_cast<float*>(memory.bytes().data()),
                         graph_.parameter_floats());
    if (makes && (inherited_.file.empty() || flags_.new_classifier)) {
      initialize_parameters(graph_, {flags_.initializer, flags_.seed, flags_.zero_init_residual},
                            flat);
    }
    if (makes && !inherited_.file.empty()) {
      load_weights(graph_, inherited_.file, flat, flags_.new_classifier);
      reorder_classes(graph_, inherited_.class_names, inputs_->class_names(), flat);
    }
    model_->initialize(flat);
  }

  const Flags& flags_;
  KVStore& store_;
  std::optional<ProgramState> saved_;  // in the checkpoint that the job goes on from
  Inheritance inherited_;
  std::unique_ptr<Inputs> inputs_;
  Settings settings_;
  Graph graph_;
  std::optional<KVStore> own_store_;  // for local steps
  std::unique_ptr<Model> model_;
  std::unique_ptr<Balancing> balancing_;
  std::unique_ptr<WeightSharing> sharing_;
};

}  // namespace

bool is_restarted() {
  return number_variable("TORCHELASTIC_RESTART_COUNT", 0, 1'000'000'000, 0) > 0;
}

void run_training(const Flags& flags, KVStore& store, const DeviceSource& make_devices) {
  TrainingRun run(flags, store);
  try {
    run.run(make_devices);
  } catch (const DiskUnreachable& error) {
    const bool cut_short = store.ended();
    if (!cut_short) tell_launcher({JobNews::Kind::kTransient});
    run.fail_with(error);
    if (cut_short) store.wait_all();  // throws the job's own cause
    throw;
  } catch (const std::exception& error) {
    run.fail_with(error);
    throw;
  }
}

}  // namespace paceline
