#pragma once

#include <vector>

#include "worker/selftest/check.h"

namespace paceline::selftest {

// Runs the checks and prints a row for each as it ends. Returns the exit status.
//
// They run in a child process. A fault on a GPU spoils its whole process, so after an exception, a
// crash or a timeout, a new child takes the next check. The caller has started no thread. With
// Options::one_process there is no child, and those end the program.
int run_table(const Options& options, const std::vector<Check>& checks);

}  // namespace paceline::selftest
