#pragma once

#include <map>
#include <string>

#include "worker/train/config/settings.h"

namespace paceline {

// One side of how a run trains, such as its learning rate.
struct RecipePart {
  std::string setting;                       // in words
  std::map<std::string, std::string> flags;  // those that were given for it, with their values

  bool operator==(const RecipePart&) const = default;
};

// What a resumed run may change, though not by forgetting a flag. What model.json holds is no part
// of it, since that may not change at all.
using Recipe = std::map<std::string, RecipePart>;

Recipe recipe_of(const Flags& flags, const Settings& settings);

// An indented line for each part that has changed and lacks a flag that it had; or "".
std::string forgotten_flags(const Recipe& saved, const Recipe& now);

std::string describe_optimizer(const Flags& flags, const Settings& settings);

// Empty for float32.
std::string describe_wire(const Flags& flags);

}  // namespace paceline
