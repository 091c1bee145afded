#pragma once

#include <filesystem>
#include <vector>

#include "worker/data/dataset/dataset.h"
#include "worker/pack/image_list.h"

namespace paceline {

// The image files of a .lst, in its order.
class ListedDataset final : public Dataset {
 public:
  // Relative paths start at `root`. `class_names` may be none. Throws Error if they are too few.
  ListedDataset(std::vector<ListedImage> images, std::filesystem::path root,
                std::vector<std::string> class_names);

  const ListedImage& line(std::uint64_t sample) const { return images_[sample]; }

  std::string describe_sample(std::uint64_t sample) const override;
  std::span<const std::uint8_t> read(std::uint64_t sample,
                                     std::vector<std::uint8_t>& buffer) const override;

 private:
  std::vector<ListedImage> images_;
  std::filesystem::path root_;
};

}  // namespace paceline
