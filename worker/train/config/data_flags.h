#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace paceline {

// Bounds that several flags share.
inline constexpr double kLargestCount = 1e15;
inline constexpr int kMaxThreads = 1024;

// Those that change the training images alone.
inline constexpr std::array kAugmentationFlags{"--augment",
                                               "--random-resized-crop",
                                               "--min-random-area",
                                               "--max-random-area",
                                               "--min-random-aspect-ratio",
                                               "--max-random-aspect-ratio",
                                               "--random-crop",
                                               "--pad-size",
                                               "--fill-value",
                                               "--random-mirror",
                                               "--brightness",
                                               "--contrast",
                                               "--saturation",
                                               "--pca-noise",
                                               "--use-imagenet-data-augmentation"};

class CommandLine;

// The part of the worker's command line that describes its input. What is empty was not given.
struct DataFlags {
  std::string data_train;
  std::string data_train_idx;
  std::string data_val;
  std::string data_val_idx;
  bool benchmark = false;
  bool test_io = false;
  std::optional<double> test_io_seconds;
  std::optional<int> label_index;
  int label_offset = 0;
  std::string class_names;
  std::optional<std::uint64_t> max_bad_samples;
  double cache_gb = 0;
  std::optional<int> cache_side;
  std::vector<double> image_shape;
  std::optional<int> num_classes;
  std::optional<std::uint64_t> num_examples;
  std::vector<double> rgb_mean;
  std::vector<double> rgb_std;
  std::optional<int> data_threads;

  std::string augment = "standard";
  std::optional<bool> random_resized_crop;
  std::optional<bool> random_crop;
  std::optional<bool> random_mirror;
  std::optional<int> pad_size;
  std::optional<int> fill_value;
  std::optional<double> min_area;
  std::optional<double> max_area;
  std::optional<double> min_aspect;
  std::optional<double> max_aspect;
  std::optional<int> resize;
  bool imagenet_augmentation = false;
  std::optional<double> brightness;
  std::optional<double> contrast;
  std::optional<double> saturation;
  std::optional<double> pca_noise;
};

void add_data_flags(CommandLine& line, DataFlags& flags);

// Throws UsageError if they contradict each other, or give a run that `trains` nothing to train on.
void check_data_flags(const DataFlags& flags, bool trains);

}  // namespace paceline
