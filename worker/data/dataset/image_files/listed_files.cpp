#include "worker/data/dataset/image_files/listed_files.h"

#include <algorithm>

#include "common/base/error.h"
#include "common/base/text.h"
#include "worker/data/formats/text_file.h"
#include "worker/data/image/image_format.h"

namespace paceline {
namespace {

namespace fs = std::filesystem;

// As in trainLabels.csv or val_images.
std::optional<Subset> subset_in_name(const fs::path& path) {
  const std::string name = lower_case(path.filename());
  if (name.find("train") != std::string::npos) return Subset::kTraining;
  if (name.find("test") != std::string::npos) return Subset::kTest;
  if (name.find("val") != std::string::npos) return Subset::kValidation;
  return std::nullopt;
}

constexpr const char* kHowToGiveRoot =
    "Move the label file into the folder in which its paths start, or give that folder to "
    "`paceline pack` with --root.";

}  // namespace

fs::path ListedFiles::find_root(const LabelFile& file, const fs::path& path,
                                const fs::path& start) {
  const fs::path home = !start.empty() ? start : path.has_parent_path() ? path.parent_path() : ".";
  if (list(home) == nullptr) fail("{} is not a folder that can be listed", home.native());
  std::vector<fs::path> roots = holders({home}, file);
  std::vector<fs::path> inner;
  if (roots.empty()) {
    inner = folders_in(home);
    std::vector<fs::path> candidates = inner;
    // Archives often unpack to train/train.
    for (const fs::path& folder : inner) {
      candidates.insert(candidates.end(), {folder / folder.filename(), folder / "images"});
    }
    roots = holders(candidates, file);
  }
  if (roots.empty() && start.empty()) roots = holders({home / "..", home / "../images"}, file);
  if (roots.empty()) {
    fail("the images of {}, such as '{}' in line {}, are not in {} or a folder in it.\n{}",
         path.native(), file.images.front().path, file.images.front().line, home.native(),
         start.empty() ? kHowToGiveRoot : "--root is the folder in which its paths start.");
  }

  // The ids of train/ and test/ may be the same numbers.
  const std::optional<Subset> subset = subset_in_name(path);
  const auto subset_of_root = [&](const fs::path& root) {
    return subset_in_name(*root.lexically_relative(home).begin());
  };
  if (subset && std::ranges::count(roots, subset, subset_of_root) > 0) {
    std::erase_if(roots, [&](const fs::path& root) { return subset_of_root(root) != subset; });
  } else if (subset && subset_of_root(roots.front())) {
    const auto namesake = std::ranges::find(inner, subset, subset_in_name);
    if (namesake != inner.end()) roots.push_back(*namesake);
  }
  if (roots.size() > 1) {
    fail("{} may list the images of {} or those of {}.\n{}", path.native(), roots[0].native(),
         roots[1].native(), kHowToGiveRoot);
  }
  for (auto& [real_path, folder] : folders_) {
    folder.entered = false;
    for (auto& [name, found] : folder.found) found = false;
  }
  return roots.front();
}

std::optional<fs::path> ListedFiles::find(const fs::path& root, std::string name) {
  const fs::path path = name;
  Folder* const folder = descend(root, path.parent_path());
  if (const std::string* found = folder ? take(*folder, path.filename(), true) : nullptr) {
    return folder->path / *found;
  }
  if (name.find('\\') == std::string::npos) return std::nullopt;
  std::ranges::replace(name, '\\', '/');
  return find(root, std::move(name));
}

std::vector<fs::path> ListedFiles::not_found_yet() const {
  std::vector<fs::path> paths;
  for (const auto& [real_path, folder] : folders_) {
    if (!folder.entered) continue;
    for (const auto& [name, found] : folder.found) {
      if (!found) paths.push_back(folder.path / name);
    }
  }
  std::ranges::sort(
      paths, {}, [](const fs::path& path) -> auto& { return path.native(); });
  return paths;
}

ListedFiles::Folder* ListedFiles::list(const fs::path& path) {
  const auto [known, is_new] = known_.emplace(path.native(), nullptr);
  if (!is_new) return known->second;
  std::error_code error;
  const fs::path real_path = fs::canonical(path, error);
  if (error) return nullptr;
  if (const auto listed = folders_.find(real_path); listed != folders_.end()) {
    return known->second = &listed->second;
  }
  fs::directory_iterator at(path, error);
  if (error == std::errc::not_a_directory || error == std::errc::permission_denied) return nullptr;
  Folder folder{.path = path};
  for (; !error && at != end(at); at.increment(error)) folder.found[at->path().filename()] = false;
  if (error) fail("cannot list {}: {}", path.native(), error.message());
  return known->second = &(folders_[real_path] = std::move(folder));
}

ListedFiles::Folder* ListedFiles::descend(const fs::path& root, const fs::path& below) {
  if (below.is_absolute()) return list(below);
  Folder* folder = list(root);
  for (auto part = below.begin(); folder != nullptr && part != below.end(); ++part) {
    if (*part == "." || *part == "..") {
      folder = list(folder->path / *part);
    } else {
      const std::string* name = take(*folder, *part, false);
      folder = name != nullptr ? list(folder->path / *name) : nullptr;
    }
  }
  return folder;
}

const std::string* ListedFiles::take(Folder& folder, const std::string& name, bool is_image) {
  folder.entered = true;
  if (const auto exact = folder.found.find(name); exact != folder.found.end()) {
    // An id may also be the name of a folder.
    std::error_code ignored;
    if (!is_image || has_image_extension(name) || !fs::is_directory(folder.path / name, ignored)) {
      exact->second = true;
      return &exact->first;
    }
  }
  if (folder.alike.empty()) {
    for (const auto& [other, found] : folder.found) {
      const fs::path path = other;
      folder.alike.emplace(folded_name(other), &other);
      if (has_image_extension(path))
        folder.alike.emplace(folded_name(path.stem().native()), &other);
    }
  }
  std::vector<const std::string*> fits;
  for (auto [at, end] = folder.alike.equal_range(folded_name(name)); at != end; ++at) {
    if (has_image_extension(*at->second) == is_image) fits.push_back(at->second);
  }
  const auto has_other_stem = [&](const std::string* fit) { return fs::path(*fit).stem() != name; };
  if (!std::ranges::all_of(fits, has_other_stem)) std::erase_if(fits, has_other_stem);
  if (fits.empty()) return nullptr;
  if (fits.size() > 1) {
    std::ranges::sort(
        fits, {}, [](const std::string* fit) -> auto& { return *fit; });
    fail("'{}' may stand for {} or for {}.\nWrite the whole name in the label file.", name,
         (folder.path / *fits[0]).native(), *fits[1]);
  }
  folder.found[*fits.front()] = true;
  return fits.front();
}

std::vector<fs::path> ListedFiles::folders_in(const fs::path& path) {
  std::vector<fs::path> folders;
  for (const auto& [name, found] : list(path)->found) {
    if (std::error_code ignored; !name.starts_with('.') && !has_image_extension(name) &&
                                 fs::is_directory(path / name, ignored)) {
      folders.push_back(path / name);
    }
  }
  std::ranges::sort(folders);
  return folders;
}

// Those that have at least half of a few images, taken from all over the file.
std::vector<fs::path> ListedFiles::holders(const std::vector<fs::path>& roots,
                                           const LabelFile& file) {
  const std::size_t probes = std::min<std::size_t>(file.images.size(), 32);
  std::vector<fs::path> holding;
  for (const fs::path& root : roots) {
    std::size_t hits = 0;
    for (std::size_t i = 0; i < probes; ++i) {
      hits += find(root, file.images[file.images.size() * i / probes].path) ? 1 : 0;
    }
    const auto is_same = [&](const fs::path& other) { return list(other) == list(root); };
    if (2 * hits >= probes && std::ranges::none_of(holding, is_same)) holding.push_back(root);
  }
  return holding;
}

}  // namespace paceline
