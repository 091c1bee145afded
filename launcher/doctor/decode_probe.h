#pragma once

#include <string>
#include <vector>

#include "common/base/clock.h"

namespace paceline {

struct DecodeRate {
  double images_per_second = 0;
  std::string data;  // the worker's account of its data sets, with their sizes and labels
};

// Runs `command`, which is paceline-worker and its flags, alone and with --test-io 1: for one pass,
// or until it has loaded for `length`. Throws Error with the worker's own.
DecodeRate time_decoding(std::vector<std::string> command, Seconds length);

}  // namespace paceline
