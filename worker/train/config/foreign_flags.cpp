#include "worker/train/config/foreign_flags.h"

#include <map>
#include <string>

namespace paceline {

void add_foreign_flags(CommandLine& line) {
  line.refuse_all({"--gpu", "--num_gpus"},
                  "The nearest is --gpus, which takes a list such as 0,1.");
  line.refuse("--train_dir", "Checkpoints and the final weights go to the directory of --out.");
  line.refuse("--pretrained", "The nearest is --init-from FILE, which starts from saved weights.");
  line.refuse("--monitor",
              "The nearest is --disp-batches, which sets how often metrics.jsonl gets a line.");
  line.refuse_all({"--profile-worker-suffix", "--profile-server-suffix"},
                  "The nearest is --trace.");
  line.refuse_all({"--fusion-threshold-mb", "--cycle-time-ms", "--p3"},
                  "Tensors are split, fused and sent by priority without tuning.");
  line.refuse_all({"--world-size", "--dist-url", "--dist-backend", "--multiprocessing-distributed"},
                  "Start the job with paceline launch -n WORKERS.");
  line.refuse_all({"--min-random-scale", "--max-random-scale", "--min-crop-size", "--max-crop-size",
                   "--max-random-rotate-angle", "--max-random-shear-ratio"},
                  "The nearest is --random-resized-crop.");
  line.refuse_all({"--max-random-h", "--max-random-s", "--max-random-l"},
                  "The nearest are --brightness, --saturation and --pca-noise.");

  const std::map<std::string, std::string> renamed{{"-a", "--network"},
                                                   {"--arch", "--network"},
                                                   {"--model", "--network"},
                                                   {"-j", "--data-nthreads"},
                                                   {"--workers", "--data-nthreads"},
                                                   {"-b", "--batch-size"},
                                                   {"--macrobatch-size", "--batch-size"},
                                                   {"--epochs", "--num-epochs"},
                                                   {"--learning-rate", "--lr"},
                                                   {"--base-lr", "--lr"},
                                                   {"--momentum", "--mom"},
                                                   {"--weight-decay", "--wd"},
                                                   {"--print-freq", "--disp-batches"},
                                                   {"--evaluate", "--num-epochs 0"},
                                                   {"--dummy", "--benchmark 1"},
                                                   {"--num_batches", "--max-steps"},
                                                   {"--nodistortions", "--augment none"},
                                                   {"--data_dir", "--data-train"},
                                                   {"--train-dir", "--data-train"},
                                                   {"--val-dir", "--data-val"},
                                                   {"--fp16-allreduce", "--wire-dtype float16"},
                                                   {"--start-epoch", "--resume"},
                                                   {"--use_fp16", "--dtype float16"},
                                                   {"--variable_update", "--kv-store"}};
  for (const auto& [name, ours] : renamed) line.refuse(name, "The nearest is " + ours + ".");
}

}  // namespace paceline
