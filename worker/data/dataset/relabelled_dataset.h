#pragma once

// Data sets that are views of another, with other labels or fewer samples.

#include <cstdint>
#include <memory>
#include <vector>

#include "worker/data/dataset/dataset.h"

namespace paceline {

// There is a label for each sample.
std::unique_ptr<Dataset> with_labels(std::unique_ptr<Dataset> data,
                                     std::vector<std::int32_t> labels, DatasetInfo info);

// Adds the source's label offset. Throws Error for a label that then is none, unless its record is
// damaged and may be skipped.
std::unique_ptr<Dataset> shift_labels(std::unique_ptr<Dataset> data, const DataSource& source);

// Class folders as the first release read them, so that its runs can go on. The images that it
// passed over for their endings count as unused. Other data stays as it is.
std::unique_ptr<Dataset> without_new_images(std::unique_ptr<Dataset> data);

}  // namespace paceline
