#include "worker/data/dataset/image_files/listed_folders.h"

#include <algorithm>
#include <iterator>
#include <string_view>
#include <unordered_map>

#include "common/base/error.h"
#include "worker/data/formats/label_file.h"

namespace paceline {
namespace {

// The folder so many levels above the image, or "".
std::string_view folder_above(std::string_view path, int levels) {
  for (; levels > 0; --levels) {
    const std::size_t slash = path.find_last_of("/\\");
    if (slash == std::string_view::npos) return {};
    path = path.substr(0, slash);
  }
  return path.substr(path.find_last_of("/\\") + 1);
}

std::map<std::int32_t, std::string> folders_at(const std::vector<ListedImage>& images, int levels) {
  std::unordered_map<std::string_view, std::int32_t> labels;
  std::map<std::int32_t, std::string> folders;
  for (const ListedImage& image : images) {
    const std::string_view folder = folder_above(image.path, levels);
    if (folder.empty() || !image.more_labels.empty()) return {};
    const auto [known, is_new] = labels.try_emplace(folder, image.label);
    if (is_new ? !folders.emplace(image.label, folder).second : known->second != image.label) {
      return {};
    }
  }
  return folders;
}

}  // namespace

std::map<std::int32_t, std::string> folders_of_labels(
    const std::vector<std::filesystem::path>& sources) {
  std::vector<ListedImage> images;
  for (std::filesystem::path list : sources) {
    if (list.extension() == ".rec") list.replace_extension(".lst");
    if (!named_like_label_file(list)) return {};
    try {
      LabelFile file = read_label_file(InputFile(list));
      std::ranges::move(file.images, std::back_inserter(images));
    } catch (const Error&) {
      return {};  // records need no list
    }
  }
  const std::map<std::int32_t, std::string> folders = folders_at(images, 1);
  // As in cat/images/1.jpg.
  return folders.empty() ? folders_at(images, 2) : folders;
}

}  // namespace paceline
