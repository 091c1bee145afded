#pragma once

#include "common/program/command_line.h"

namespace paceline {

// Flags that users bring from MXNet, PyTorch, tf_cnn_benchmarks and Horovod, and that Paceline
// lacks. None is ignored: each is an error that names the nearest thing, unless its value asks for
// what Paceline does anyway.
void add_foreign_flags(CommandLine& line);

}  // namespace paceline
