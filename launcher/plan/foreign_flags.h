#pragma once

// What to say to the options of mpirun, srun, horovodrun, torchrun and MXNet's launch.py.

#include "common/program/command_line.h"

namespace paceline {

// Those that say where workers run, for a command that has -n and -H.
void refuse_foreign_placement_flags(CommandLine& flags);

// The same for `paceline run`, which has torchrun's in their place.
void refuse_placement_flags_of_launch(CommandLine& flags);

// The others.
void refuse_foreign_job_flags(CommandLine& flags);

}  // namespace paceline
