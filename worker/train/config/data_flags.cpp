#include "worker/train/config/data_flags.h"

#include "common/base/error.h"
#include "common/program/command_line.h"
#include "worker/data/formats/file_scan.h"

namespace paceline {

void add_data_flags(CommandLine& line, DataFlags& flags) {
  line.section("Data");
  line.path("--data-train", flags.data_train,
            "class folders, a label file, RecordIO, TFRecord, WebDataset, CIFAR or IDX; may be a "
            "quoted glob");
  line.text("--data-train-idx", flags.data_train_idx, "its .idx files (optional)");
  line.path("--data-val", flags.data_val, "validated after every epoch");
  line.text("--data-val-idx", flags.data_val_idx, "its .idx files (optional)");
  line.on_off("--benchmark", flags.benchmark, "train on a fixed, random batch in each worker");
  line.on_off("--test-io", flags.test_io, "time the loader alone, for one epoch by default");
  line.number("--test-io-seconds", flags.test_io_seconds, {0, 1e6},
              "end that early, this long after its warm-up");
  line.number("--label-index", flags.label_index, {0, kHighestLabelIndex},
              "which of a record's several labels is its class, from 0");
  line.number("--label-offset", flags.label_offset, {-(1 << 24), 1 << 24},
              "added to every label; -1 if they start at 1");
  line.path("--class-names", flags.class_names, "a file with one to a line, from class 0 on");
  line.number("--max-bad-samples", flags.max_bad_samples, {0, kLargestCount},
              "skip up to so many damaged ones over the job (100, or 0.1%)");
  line.numbers("--image-shape", flags.image_shape, true, {1, 65536}, "channels,height,width");
  line.number("--num-classes", flags.num_classes, {1, 1 << 24}, "default: from the labels");
  line.number("--num-examples", flags.num_examples, {1, kLargestCount},
              "checked against the data; with --benchmark, the size of an epoch");
  line.numbers("--rgb-mean", flags.rgb_mean, false, {-1e6, 1e6}, "per channel, on the 0-255 scale");
  line.numbers("--rgb-std", flags.rgb_std, false, {1e-6, 1e6}, "per channel, on the 0-255 scale");
  line.number("--data-nthreads", flags.data_threads, {1, kMaxThreads},
              "default: from the cores and the demand");
  line.number("--cache-gb", flags.cache_gb, {0, 1e6}, "of decoded images, in each worker (0)");
  line.number("--cache-side", flags.cache_side, {0, 16384},
              "their shorter side (that of --resize); 0: as stored");

  line.section("Augmentation");
  line.choice("--augment", flags.augment, {"standard", "none"}, "what the flags below adjust");
  line.on_off("--random-resized-crop", flags.random_resized_crop, "crop a random part and resize");
  line.number("--min-random-area", flags.min_area, {1e-6, 1}, "of that part (0.08)");
  line.number("--max-random-area", flags.max_area, {1e-6, 1}, "of that part (1)");
  line.number("--min-random-aspect-ratio", flags.min_aspect, {1e-3, 1e3}, "of that part (0.75)");
  line.number("--max-random-aspect-ratio", flags.max_aspect, {0, 1e3},
              "of that part (1.33); without the minimum, 1 plus or minus this");
  line.on_off("--random-crop", flags.random_crop, "crop at a random place, at the same scale");
  line.number("--pad-size", flags.pad_size, {0, 4096}, "pixels added on each side before that");
  line.number("--fill-value", flags.fill_value, {0, 255}, "their value (0)");
  line.on_off("--random-mirror", flags.random_mirror, "mirror half of the images");
  line.number("--resize", flags.resize, {0, 65536},
              "shorter side before a plain crop; 0: as it is");
  line.number("--brightness", flags.brightness, {0, 1}, "scale it by 1 plus or minus this (0)");
  line.number("--contrast", flags.contrast, {0, 1}, "likewise (0)");
  line.number("--saturation", flags.saturation, {0, 1}, "likewise (0)");
  line.number("--pca-noise", flags.pca_noise, {0, 1}, "deviation of AlexNet's lighting noise (0)");
  line.on_off("--use-imagenet-data-augmentation", flags.imagenet_augmentation,
              "resized crop, mirror, those three at 0.4, and lighting at 0.1");
}

void check_data_flags(const DataFlags& flags, bool trains) {
  const bool has_data = !flags.data_train.empty() || !flags.data_val.empty();
  if (flags.benchmark && has_data) {
    fail<UsageError>("--benchmark 1 makes its own data, so drop it or --data-train and --data-val");
  }
  if (flags.test_io && flags.data_train.empty()) {
    fail<UsageError>("--test-io 1 times the loading of --data-train, so pass that");
  }
  if (flags.cache_side && flags.cache_gb == 0) fail<UsageError>("--cache-side needs --cache-gb");
  if (flags.imagenet_augmentation && flags.augment == "none") {
    fail<UsageError>("--use-imagenet-data-augmentation 1 does not go with --augment none");
  }
  if (!flags.benchmark && flags.data_train.empty() && !(has_data && !trains)) {
    fail<UsageError>("nothing to train on. Pass --data-train FILE, or --benchmark 1.");
  }
  if (flags.data_val.empty() && !flags.data_val_idx.empty()) {
    fail<UsageError>("--data-val-idx needs --data-val");
  }
  if (flags.data_train.empty() && !flags.data_train_idx.empty()) {
    fail<UsageError>("--data-train-idx needs --data-train");
  }
  if (!flags.image_shape.empty() && flags.image_shape.size() != 3) {
    fail<UsageError>("--image-shape takes channels,height,width, such as 3,224,224");
  }
}

}  // namespace paceline
