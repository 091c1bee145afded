#pragma once

#include <optional>
#include <string>

#include "worker/train/config/settings.h"

namespace paceline {

// `native` is the shape of the stored images, if they all have one. Throws UsageError for flags
// that contradict each other.
Preprocessing choose_preprocessing(const Flags& flags, const NetworkOptions& network,
                                   const std::optional<ImageShape>& native);

// A warning if --rgb-mean or --rgb-std look like PyTorch's, on the 0-1 scale.
std::optional<std::string> pixel_scale_warning(const Flags& flags);

}  // namespace paceline
