#pragma once

#include <memory>

#include "worker/data/dataset/dataset.h"

namespace paceline {

// `data` under the source's label offset and class names. Throws Error.
std::unique_ptr<Dataset> relabel(std::unique_ptr<Dataset> data, const DataSource& source);

}  // namespace paceline
