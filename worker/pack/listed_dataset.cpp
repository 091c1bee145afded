#include "worker/pack/listed_dataset.h"

#include <algorithm>

#include "worker/data/dataset/folder_dataset.h"

namespace paceline {
namespace {

std::vector<std::int32_t> classes_of(const std::vector<ListedImage>& images) {
  std::vector<std::int32_t> labels;
  labels.reserve(images.size());
  for (const ListedImage& image : images) {
    labels.push_back(static_cast<std::int32_t>(image.labels.front()));
  }
  return labels;
}

}  // namespace

ListedDataset::ListedDataset(std::vector<ListedImage> images, std::filesystem::path root,
                             std::vector<std::string> class_names)
    : Dataset(classes_of(images), {.class_names = std::move(class_names)}),
      images_(std::move(images)),
      root_(std::move(root)) {
  if (const std::size_t names = info().class_names.size(); names > 0) {
    check_labels(*this, static_cast<int>(names));
  }
}

std::string ListedDataset::describe_sample(std::uint64_t sample) const {
  std::string path = images_[sample].path;
  // A list that was made on Windows.
  if (std::error_code ignored;
      path.find('\\') != std::string::npos && !exists(root_ / path, ignored)) {
    std::ranges::replace(path, '\\', '/');
  }
  return root_ / path;
}

std::span<const std::uint8_t> ListedDataset::read(std::uint64_t sample,
                                                  std::vector<std::uint8_t>& buffer) const {
  return read_image_file(describe_sample(sample), buffer);
}

}  // namespace paceline
