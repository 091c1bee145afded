#pragma once

// What `paceline bench` commands share: one command line holds flags for the launcher and for the
// workers, in any order.

#include <initializer_list>
#include <string>
#include <string_view>
#include <vector>

#include "launcher/hosts/launch_config.h"

namespace paceline {

bool asks_for_help(const std::string& word);

bool has_flag(const std::vector<std::string>& words, std::initializer_list<std::string_view> names);

// Moves those flags, with their values, out of `words`.
std::vector<std::string> take_flags(std::vector<std::string>& words,
                                    std::initializer_list<std::string_view> with_value,
                                    std::initializer_list<std::string_view> without_value);

// A job of `program`, which gets the flags that are not the launcher's. It has `workers` unless
// the flags say otherwise. Throws UsageError.
LaunchConfig launch_for_bench(const std::string& program, std::vector<std::string> words,
                              int workers);

}  // namespace paceline
