#include "worker/train/config/foreign_flags.h"

#include <initializer_list>
#include <string>

namespace paceline {

void add_foreign_flags(CommandLine& line) {
  line.refuse_all({"--gpu", "--num-gpus", "--device", "--cuda"},
                  "The nearest is --gpus, which takes a list such as 0,1.");
  line.refuse_all({"--fp16", "--half", "--amp", "--use_fp16", "--use-mixed-precision",
                   "--auto_mixed_precision", "--precision"},
                  "The nearest is --dtype float16 or bfloat16, on GPUs. To halve the traffic "
                  "instead, pass --wire-dtype float16.");
  line.refuse_all({"--log-dir", "--output-dir", "--save-dir", "--checkpoint-format"},
                  "Checkpoints, metrics and the final weights go to the directory of --out.");
  line.refuse_all({"--pretrained", "--use-pretrained", "--pretrained-model", "--weights"},
                  "The nearest is --init-from FILE, which starts from saved weights.");
  line.refuse_all({"-n", "-np", "--num-proc", "--num-workers", "-H", "--hosts", "--hostfile",
                   "--ps_hosts", "--worker_hosts", "--job_name", "--task_index", "--horovod",
                   "--local-rank", "--nproc-per-node"},
                  "Start a job with paceline launch -n WORKERS -H HOSTS paceline-worker. For the "
                  "number of decoders, pass --data-nthreads.");
  // Horovod's data, and tf_cnn_benchmarks's checkpoints.
  line.refuse("--train-dir", "The nearest is --data-train for the images, or --out for results.");
  line.refuse("-x", "Pass variables with paceline launch --env.");
  line.refuse_all({"--batches-per-allreduce", "--gradient-accumulation-steps"},
                  "The nearest is --batch-size; a step takes one pass on each worker.");
  line.refuse_all({"--use-adasum", "--gradient-predivide-factor", "--all_reduce_spec",
                   "--local_parameter_device", "--hierarchical_copy", "--gradient_repacking"},
                  "Each update is the mean over all samples; --kv-store says where it is taken.");
  line.refuse_all({"--xla", "--xla_compile", "--data_format", "--mode", "--hybridize"},
                  "The trainer chooses layouts and kernels itself.");
  line.refuse_all({"--num_warmup_batches", "--num-warmup-batches"},
                  "The reported speed leaves the first steps out by itself.");
  line.refuse("--monitor",
              "The nearest is --disp-batches, which sets how often metrics.jsonl gets a line.");
  line.refuse_all(
      {"--profile-worker-suffix", "--profile-server-suffix", "--timeline-filename", "--trace_file"},
      "The nearest is --trace.");
  line.refuse_all({"--fusion-threshold-mb", "--cycle-time-ms", "--autotune", "--p3"},
                  "Tensors are split, fused and sent by priority without tuning.");
  line.refuse_all({"--world-size", "--dist-url", "--dist-backend", "--multiprocessing-distributed"},
                  "Start the job with paceline launch -n WORKERS.");
  line.refuse_all({"--min-random-scale", "--max-random-scale", "--min-crop-size", "--max-crop-size",
                   "--max-random-rotate-angle", "--max-random-shear-ratio"},
                  "The nearest is --random-resized-crop.");
  line.refuse_all({"--max-random-h", "--max-random-s", "--max-random-l"},
                  "The nearest are --brightness, --saturation and --pca-noise.");

  const auto rename = [&](std::initializer_list<const char*> names, const std::string& ours) {
    line.refuse_all(names, "The nearest is " + ours + ".");
  };
  rename({"-a", "--arch", "--model"}, "--network");
  rename({"-j", "--workers", "--num-data-workers", "--datasets_num_private_threads"},
         "--data-nthreads");
  rename({"--num_intra_threads"}, "--compute-threads");
  rename({"-b", "--macrobatch-size", "--val-batch-size"}, "--batch-size");
  rename({"--batch_size"}, "--batch-size, which is for all of a worker's devices together");
  rename({"--epochs"}, "--num-epochs");
  rename({"--learning-rate", "--base-lr", "--init_learning_rate"}, "--lr");
  rename({"--lr-mode", "--lr-scheduler"}, "--lr-schedule");
  rename({"--lr-decay", "--lr-gamma", "--learning_rate_decay_factor"}, "--lr-factor");
  rename({"--lr-decay-epoch", "--lr-step-size", "--num_epochs_per_decay",
          "--piecewise_learning_rate_schedule"},
         "--lr-step-epochs");
  rename({"--lr-warmup-epochs", "--num_learning_rate_warmup_epochs"}, "--warmup-epochs");
  rename({"--momentum"}, "--mom");
  rename({"--weight-decay"}, "--wd");
  rename({"--no-wd"}, "--no-wd-norm");
  rename({"--last-gamma"}, "--zero-init-residual");
  rename({"--print-freq", "--log-interval", "--display_every"}, "--disp-batches");
  rename({"-e", "--evaluate", "--eval", "--test-only", "--forward_only"}, "--num-epochs 0");
  rename({"--dummy", "--synthetic"}, "--benchmark 1");
  rename({"--num_batches", "--num-iters", "--num-batches-per-iter"}, "--max-steps");
  rename({"--nodistortions"}, "--augment none");
  rename({"--data", "--data-dir", "--data_name", "--rec-train"}, "--data-train");
  rename({"--val-dir", "--rec-val"}, "--data-val");
  rename({"--input-size"}, "--image-shape");
  rename({"--fp16-allreduce", "--compression"}, "--wire-dtype float16");
  rename({"--gradient_clip", "--clip-grad", "--max-grad-norm"}, "--clip-grad-norm");
  rename({"--bf16"}, "--dtype bfloat16");
  rename({"--fp16_loss_scale", "--fp16_enable_auto_loss_scale"}, "--loss-scale");
  rename({"--no-cuda", "--cpu"}, "--cpu-devices 1");
  rename({"--start-epoch", "--resume-epoch"}, "--resume");
  rename({"--save_model_steps"}, "--checkpoint-steps");
  rename({"--save-frequency"}, "--save-period");
  rename({"--tf_random_seed"}, "--seed");
  rename({"--variable_update", "--kvstore"}, "--kv-store");
}

}  // namespace paceline
