#pragma once

#include <cstddef>
#include <filesystem>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>
#include <utility>
#include <vector>

#include "worker/data/formats/label_file.h"

namespace paceline {

// Finds the files that a label file names. It lists each folder once, and opens no image.
class ListedFiles {
 public:
  struct Found {
    std::string path;
    const ListedImage* first_row = nullptr;  // that led to this file
  };

  // The folder in which the paths of `file`, which is at `path`, start. It is `start`, or a folder
  // in that. Without `start` it is the label file's folder, one in that, or the one above. Throws
  // Error if the images are in none of them, or in several.
  std::filesystem::path find_root(const LabelFile& file, const std::filesystem::path& path,
                                  const std::filesystem::path& start);

  // The file that `row` stands for below `root`, if there is one. Its path may lack its ending,
  // start with a needless slash, have backslashes, or be in another letter case or Unicode form.
  // Throws Error if several fit.
  std::optional<Found> find(const std::filesystem::path& root, const ListedImage& row);

  // What else lies in the folders that find() went through, folder by folder.
  std::vector<std::string> not_found_yet() const;

 private:
  // Sorted, and each with the place of its entry in `Folder::names`.
  using Names = std::vector<std::pair<std::string, std::size_t>>;

  struct Folder {
    std::string path;  // it ends in a slash
    Names names;
    Names folded;                                       // filled at the first need
    std::vector<const ListedImage*> first_rows;         // by place; none if it was not entered
    std::map<std::string, Folder*, std::less<>> below;  // by the way there, as rows spell it

    std::vector<std::size_t> fits(const Names& among, std::string_view name, bool is_image) const;
    std::optional<Found> take(std::string_view name, bool is_image, const ListedImage& row);
  };

  Folder* list(const std::filesystem::path& path);
  Folder* descend(Folder& root, std::string_view way, const ListedImage& row);
  std::optional<Found> find_as(std::string_view name, Folder& root, const ListedImage& row);
  std::vector<std::filesystem::path> folders_in(const std::filesystem::path& path);
  std::vector<std::filesystem::path> holders(const std::vector<std::filesystem::path>& roots,
                                             const LabelFile& file);

  std::map<std::filesystem::path, Folder> folders_;  // by their real paths
  std::unordered_map<std::string, Folder*> known_;   // by the paths that were asked for
};

}  // namespace paceline
