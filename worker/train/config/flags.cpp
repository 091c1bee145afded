#include "worker/train/config/flags.h"

#include <sstream>
#include <utility>

#include "common/base/error.h"
#include "common/program/command_line.h"
#include "worker/device/gpus.h"
#include "worker/kvstore/store_type.h"
#include "worker/nn/initializer.h"
#include "worker/nn/networks.h"
#include "worker/train/config/foreign_flags.h"
#include "worker/train/config/loss_scale.h"

namespace paceline {
namespace {

constexpr int kMaxBatch = 1 << 20;

void add_network_flags(CommandLine& line, Flags& flags) {
  line.section("Network");
  line.choice("--network", flags.network, network_names(), "what to train");
  line.number("--num-layers", flags.num_layers, {1, 10000}, "the depth of resnet");
  line.number("--dropout", flags.dropout, {0, 0.999}, "in place of the network's own rate");
  line.choice("--initializer", flags.initializer, initializer_names(), "random weights");
  line.on_off("--zero-init-residual", flags.zero_init_residual, "residual branches start at zero");
  line.path("--init-from", flags.init_from,
            "start from safetensors, MXNet's .params or a run, with its model.json");
  line.on_off("--new-classifier", flags.new_classifier, "leave that file's last layer out");
}

void add_training_flags(CommandLine& line, Flags& flags) {
  line.section("Training");
  line.number("--batch-size", flags.batch_size, {1, kMaxBatch}, "per worker, over all its devices");
  line.on_off("--balance", flags.balance, "shares of the global batch follow the workers' speeds");
  line.number("--num-epochs", flags.num_epochs, {0, 1e9}, "0 only validates");
  line.number("--max-steps", flags.max_steps, {0, kLargestCount}, "stop early");
  line.number("--seed", flags.seed, {0, kLargestCount}, "of weights, order and augmentation (0)");
  line.choice("--optimizer", flags.optimizer, {"sgd", "nag", "adam", "adamw"}, "update rule");
  line.number("--lr", flags.lr, {0, 1e30}, "learning rate, used as given");
  line.choice("--lr-schedule", flags.lr_schedule, {"cosine", "step", "poly", "constant"},
              "how it falls");
  line.text("--lr-step-epochs", flags.lr_step_epochs, "such as 30,60,80; or pow2 for a polynomial");
  line.number("--lr-factor", flags.lr_factor, {0, 1e6}, "at each of those epochs, up to 1 (0.1)");
  line.number("--warmup-epochs", flags.warmup_epochs, {0, 1e9}, "over which the rate rises");
  line.choice("--warmup-strategy", flags.warmup_strategy, {"linear", "power2", "sqrt"},
              "its shape");
  line.number("--mom", flags.momentum, {0, 0.9999}, "momentum of sgd and nag (0.9)");
  line.number("--wd", flags.weight_decay, {0, 1e6}, "weight decay (0.0001; adamw 0.01)");
  line.on_off("--no-wd-norm", flags.no_wd_norm, "no decay on batch norm's scale and shift");
  line.number("--clip-grad-norm", flags.clip_grad_norm, {1e-6, 1e9},
              "clip each step's mean gradient to this norm, and log the norm");
  line.number("--label-smoothing", flags.label_smoothing, {0, 1}, "(0)");
  line.number("--top-k", flags.top_k, {0, 1 << 24}, "also report top-k accuracy");
  line.number("--disp-batches", flags.disp_batches, {1, 1e9}, "steps between log lines");
  line.path("--log-samples", flags.log_samples, "append the samples of each step to this file");
  line.on_off("--allow-changes", flags.allow_changes,
              "resume although a flag is left out, or images were replaced");
}

// The device flags as they were typed. No argument can hold the text that stands for none.
struct DeviceWords {
  static constexpr std::string_view kNotGiven{"\0", 1};

  std::string gpus{kNotGiven};
  std::optional<int> cpu_devices;
  std::string paced_changes;
  std::string dtype = "float32";
};

void add_device_flags(CommandLine& line, Flags& flags, DeviceWords& words) {
  line.section("Devices");
  line.text("--gpus", words.gpus, "such as 0,1; default: those that the launcher gives, if any");
  line.number("--cpu-devices", words.cpu_devices, {1, kMaxDevices}, "replicas on the CPU (1)");
  line.number("--paced-rate", flags.paced_rate, {1e-3, 1e9},
              "compute nothing, and take as long as a worker with so many images/s");
  line.text("--paced-changes", words.paced_changes,
            "other rates from some steps on, such as 100:40,200:120");
  line.number("--compute-threads", flags.compute_threads, {1, kMaxThreads}, "per CPU device");
  line.choice("--dtype", words.dtype, dtype_names(),
              "of activations on GPUs; weights stay float32");
  line.number("--loss-scale", flags.loss_scale, {1, LossScale::kLargest},
              "where the dynamic scale starts (float16: 65536; otherwise there is none)");
  line.on_off("--deterministic", flags.deterministic, "equal runs on GPUs give equal bytes");
}

void read_paced_changes(const std::string& list, Flags& flags) {
  for (const std::string& change : split_list(list)) {
    if (!flags.paced_rate) fail<UsageError>("--paced-changes needs --paced-rate");
    std::istringstream parts(change);
    std::int64_t step = 0;
    char colon = 0;
    double rate = 0;
    if (!(parts >> step >> colon >> rate) || !parts.eof() || step < 0 || colon != ':' ||
        rate < 1e-3 || rate > 1e9) {
      fail<UsageError>("--paced-changes takes STEP:RATE, with a rate from 0.001 to 1e9; not '{}'",
                       change);
    }
    flags.paced_changes[step] = rate;
  }
}

void choose_devices(const DeviceWords& words, Flags& flags) {
  read_paced_changes(words.paced_changes, flags);
  if (flags.paced_rate) {
    if (words.cpu_devices || (words.gpus != DeviceWords::kNotGiven && !words.gpus.empty())) {
      fail<UsageError>("--paced-rate stands in for a worker's devices, so drop it or {}",
                       words.cpu_devices ? "--cpu-devices" : "--gpus");
    }
  } else if (words.gpus != DeviceWords::kNotGiven) {
    flags.gpus = parse_gpu_list("--gpus", words.gpus);
    if (!flags.gpus.empty() && words.cpu_devices) {
      fail<UsageError>("a worker uses --gpus or --cpu-devices, not both");
    }
  } else if (!words.cpu_devices) {
    flags.gpus = parse_gpu_list("PACELINE_GPUS", environment_variable("PACELINE_GPUS"));
    flags.gpus_from_slots = !flags.gpus.empty();
  }
  flags.cpu_devices = words.cpu_devices.value_or(1);
  flags.dtype = parse_dtype(words.dtype);
  if (flags.gpus.empty() && flags.dtype != DType::kFloat32) {
    fail<UsageError>("--dtype {} needs --gpus: the CPU device computes in float32", words.dtype);
  }
}

// The flags of the exchange as they were typed.
struct WireWords {
  std::string dtype = environment_variable("PACELINE_WIRE_DTYPE");
  std::string compression = "none";
  std::optional<float> threshold;
};

void add_job_flags(CommandLine& line, Flags& flags, WireWords& words) {
  line.section("Job");
  line.text("--kv-store", flags.kv_store,
            "local, device, nccl, dist_sync, dist_device_sync, dist_async or dist_device_async");
  line.choice("--transport", flags.transport, {"auto", "tcp"}, "to servers on this host");
  line.choice("--wire-dtype", words.dtype, wire_type_names(),
              "of gradients and weights between workers and servers; int: with local steps");
  line.number("--local-steps", flags.local_steps, {1, kMostLocalSteps},
              "for slow links: exchange each weight only once in so many steps");
  line.choice("--gc-type", words.compression, {"none", "2bit"}, "compression of gradients");
  line.number("--gc-threshold", words.threshold, {1e-30, 1e30}, "of 2bit (0.5)");
  line.number("--max-staleness", flags.max_staleness, {0, 1e9},
              "async: the most updates between reading weights and their gradient's arrival");
  line.member(flags.member);
}

void choose_wire(const WireWords& words, Flags& flags) {
  if (flags.local_steps == 0)
    flags.local_steps = number_variable(kLocalStepsVariable, 1, kMostLocalSteps, 0);
  if (flags.local_steps > 0) flags.given["--local-steps"] = std::to_string(flags.local_steps);
  if (!words.dtype.empty()) {
    if (flags.local_steps > 0) {
      flags.local_wire_type = parse_wire_type(words.dtype);
    } else {
      flags.wire_dtype = parse_dtype(words.dtype);
    }
    flags.given["--wire-dtype"] = words.dtype;  // perhaps to the launcher
  }
  flags.two_bit = words.compression == "2bit";
  if (words.threshold && !flags.two_bit) fail<UsageError>("--gc-threshold needs --gc-type 2bit");
  flags.gc_threshold = words.threshold.value_or(flags.gc_threshold);
}

void add_output_flags(CommandLine& line, Flags& flags) {
  line.section("Weights by epoch, as in MXNet");
  line.path("--model-prefix", flags.model_prefix, "save them as PREFIX-0001.params and so on");
  line.number("--save-period", flags.save_period, {1, 1e9}, "every so many epochs (1)");
  line.number("--load-epoch", flags.load_epoch, {0, 1e9}, "go on from that epoch's file");

  line.section("A worker that runs alone (in a job, paceline launch takes these)");
  line.path("--out", flags.out, "the run directory");
  line.toggle("--overwrite", flags.overwrite, "replace an earlier run in --out");
  add_checkpoint_flags(line, flags.checkpoints);
  line.toggle("--trace", flags.trace, "write trace.json, for Perfetto");
  line.number("--metrics-port", flags.metrics_port, {0, 65535}, "serve Prometheus text there");
  line.text("--metrics-host", flags.metrics_host, "the address to serve it on (127.0.0.1)");
}

void check_output_flags(const Flags& flags) {
  if (flags.model_prefix.empty() && (flags.save_period || flags.load_epoch)) {
    fail<UsageError>("{} needs --model-prefix",
                     flags.load_epoch ? "--load-epoch" : "--save-period");
  }
  if (flags.load_epoch && !flags.init_from.empty()) {
    fail<UsageError>("--load-epoch and --init-from both give the first weights, so drop one");
  }
  if (flags.new_classifier && flags.init_from.empty()) {
    fail<UsageError>("--new-classifier needs --init-from");
  }
  if (!flags.metrics_host.empty() && !flags.metrics_port) {
    fail<UsageError>("--metrics-host needs --metrics-port");
  }
  if (flags.member.scheduler_host.empty()) return;
  const CheckpointOptions usual;
  for (const auto& [name, given] :
       {std::pair("--out", !flags.out.empty()),
        {"--overwrite", flags.overwrite},
        {"--resume", !flags.checkpoints.resume.empty()},
        {"--checkpoint-steps", flags.checkpoints.every_steps > 0},
        {"--checkpoint-minutes", flags.checkpoints.every_minutes.has_value()},
        {"--keep-checkpoints", flags.checkpoints.keep != usual.keep},
        {"--stop-timeout", flags.checkpoints.stop_seconds != usual.stop_seconds},
        {"--trace", flags.trace},
        {"--metrics-port", flags.metrics_port.has_value()}}) {
    if (!given) continue;
    fail<UsageError>(
        "the scheduler writes a job's run directory. Give {} to paceline launch, before the "
        "command.",
        name);
  }
}

void read_loss_names(const std::string& list, Flags& flags) {
  for (const std::string& name : split_list(list)) {
    if (name == "nll" || name == "nll_loss") {
      flags.nll_loss = true;
    } else if (name != "ce") {
      fail<UsageError>("--loss takes ce, nll or nll_loss; not '{}'", name);
    }
  }
}

// Of a command line that was accepted, in which no value starts with two dashes.
std::map<std::string, std::string> flags_given(const std::vector<std::string>& arguments) {
  std::map<std::string, std::string> given;
  std::string name;
  for (const std::string& word : arguments) {
    const std::size_t equals = word.find('=');
    if (!word.starts_with("--")) {
      given[name] = word;
      continue;
    }
    name = word.substr(0, equals);
    given[name] = equals == std::string::npos ? "" : word.substr(equals + 1);
  }
  return given;
}

void check_local_steps(const Flags& flags) {
  if (flags.local_steps == 0) return;
  if (flags.two_bit) {
    fail<UsageError>(
        "--gc-type 2bit codes gradients, and --local-steps sends none. Drop it, and pass "
        "--wire-dtype int4.");
  }
  if (!flags.kv_store.empty() && StoreType::parse(flags.kv_store).async) {
    fail<UsageError>(
        "--local-steps needs a sync --kv-store. For workers that each go at their own pace, give "
        "paceline launch --min-workers.");
  }
}

void check(const Flags& flags) {
  if (!flags.kv_store.empty()) StoreType::parse(flags.kv_store);
  check_data_flags(flags, flags.num_epochs != 0U);
  if (flags.member.scheduler_host.empty() && flags.member.rank > 0) {
    fail<UsageError>("rank {} needs a job; pass --scheduler HOST:PORT", flags.member.rank);
  }
  if (flags.test_io_seconds && !(flags.test_io && flags.member.scheduler_host.empty())) {
    fail<UsageError>("--test-io-seconds needs --test-io 1, and a worker that runs alone");
  }
  if (flags.benchmark && !flags.log_samples.empty()) {
    fail<UsageError>("--log-samples needs data, and --benchmark 1 has none");
  }
  if (flags.momentum && flags.optimizer.starts_with("adam")) {
    fail<UsageError>("--mom belongs to sgd and nag, not to {}", flags.optimizer);
  }
  if (flags.max_staleness && (flags.kv_store.empty() || !StoreType::parse(flags.kv_store).async)) {
    fail<UsageError>("--max-staleness needs --kv-store dist_async: sync gradients are never stale");
  }
  if (flags.balance && !flags.kv_store.empty() && StoreType::parse(flags.kv_store).async) {
    fail<UsageError>(
        "--balance 1 is for sync mode: with --kv-store {} each worker takes batches at its own "
        "pace already. Drop one.",
        flags.kv_store);
  }
  if (flags.balance && flags.local_steps > 0) {
    fail<UsageError>(
        "--balance 1 divides a batch that the workers take together, and with --local-steps each "
        "takes its own. Drop one; under --min-workers, local steps wait for no slow worker.");
  }
  check_local_steps(flags);
  check_output_flags(flags);
}

}  // namespace

std::optional<Flags> parse_flags(const std::vector<std::string>& arguments) {
  Flags flags;
  flags.member = MemberConfig::from_environment();
  CommandLine line("paceline-worker",
                   "Trains an image classifier, alone or as one worker of a job. Defaults follow "
                   "the network and the data, and are printed at the start.");
  add_network_flags(line, flags);
  add_data_flags(line, flags);
  add_training_flags(line, flags);
  std::string loss;
  line.text("--loss", loss, "more metrics: ce (always on), nll");
  DeviceWords devices;
  add_device_flags(line, flags, devices);
  WireWords wire;
  add_job_flags(line, flags, wire);
  add_output_flags(line, flags);
  add_foreign_flags(line);
  if (!line.parse(arguments)) return std::nullopt;

  if (const std::string role = environment_variable("DMLC_ROLE");
      !role.empty() && role != "worker") {
    fail<UsageError>(
        "DMLC_ROLE is '{}', but this is the worker. Each role has its own program: "
        "paceline-scheduler, paceline-server and paceline-worker.",
        role);
  }
  flags.given = flags_given(arguments);
  read_loss_names(loss, flags);
  choose_devices(devices, flags);
  choose_wire(wire, flags);
  check(flags);
  return flags;
}

}  // namespace paceline
