#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "worker/data/dataset/dataset.h"
#include "worker/data/formats/label_file.h"

namespace paceline {

// Finds the files that a label file names. It lists each folder once, and opens no image.
class ListedFiles {
 public:
  // The folder in which the paths of `file`, which is at `path`, start. It is `start`, or a folder
  // in that. Without `start` it is the label file's folder, one in that, or the one above. Throws
  // Error if the images are in none of them, or in several.
  std::filesystem::path find_root(const LabelFile& file, const std::filesystem::path& path,
                                  const std::filesystem::path& start);

  // The file that `name` stands for below `root`, if there is one. The name may lack its ending,
  // have backslashes, or be in another letter case or Unicode form. Throws Error if several fit.
  std::optional<std::filesystem::path> find(const std::filesystem::path& root, std::string name);

  // What else lies in the folders that find() went through, in the order of the paths.
  std::vector<std::filesystem::path> not_found_yet() const;

 private:
  struct Folder {
    std::filesystem::path path;
    std::unordered_map<std::string, bool> found;  // by name
    // The names by their folded form, and those of images by that without the ending too. Filled at
    // the first need.
    std::unordered_multimap<std::string, const std::string*> alike;
    bool entered = false;
  };

  Folder* list(const std::filesystem::path& path);
  Folder* descend(const std::filesystem::path& root, const std::filesystem::path& below);
  static const std::string* take(Folder& folder, const std::string& name, bool is_image);
  std::vector<std::filesystem::path> folders_in(const std::filesystem::path& path);
  std::vector<std::filesystem::path> holders(const std::vector<std::filesystem::path>& roots,
                                             const LabelFile& file);

  std::map<std::filesystem::path, Folder> folders_;  // by their real paths
  std::unordered_map<std::string, Folder*> known_;   // by the paths that were asked for
};

}  // namespace paceline
