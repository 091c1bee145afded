#pragma once

#include <string>
#include <string_view>

#include "common/base/random.h"

namespace paceline {

// Up to 11 of those letters.
inline std::string random_text(Random& random, std::string_view alphabet) {
  std::string text(random.below(12), ' ');
  for (char& letter : text) letter = alphabet[random.below(alphabet.size())];
  return text;
}

}  // namespace paceline
