#pragma once

#include <map>
#include <string>

namespace paceline {

// How the scheduler's advice is to name this program's flags; see RunDescription::phrases.
inline std::map<std::string, std::string> trainer_phrases() {
  return {{"async", "`--kv-store dist_async`"},
          {"balance", "`--balance 1`"},
          {"wire-dtype", "`--wire-dtype bfloat16`"},
          {"local-steps", "`--local-steps {} --wire-dtype int4`"},
          {"transport", "shared memory, which `--transport tcp` turns off"},
          {"staleness", "the bound of `--max-staleness`"},
          {"threads", "`--data-nthreads {}`"},
          {"pack", "images resized to {} by `paceline pack --resize {}`"},
          {"cache", "`--cache-gb {}`"},
          {"other-model", "To start a new run from its weights, pass --init-from."}};
}

}  // namespace paceline
