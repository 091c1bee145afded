// Any bytes are refused, or give labelled images that read back the same from a clean CSV file.

#include <algorithm>
#include <boost/algorithm/string/replace.hpp>
#include <set>
#include <string>
#include <utility>

#include "tests/fuzz/memory_file.h"
#include "worker/data/formats/file_scan.h"
#include "worker/data/formats/label_file.h"

namespace paceline::test {
namespace {

LabelFile parse(std::string_view text) {
  const MemoryFile file({reinterpret_cast<const std::uint8_t*>(text.data()), text.size()});
  return read_label_file(InputFile(file.path()));
}

void check(const LabelFile& file) {
  invariant(!file.images.empty(), "a file without images got through");
  const std::set<std::string> names(file.class_names.begin(), file.class_names.end());
  invariant(names.size() == file.class_names.size() && !names.contains(""), "a name is bad");
  const int classes = names.empty() ? kLabelLimit : static_cast<int>(names.size());
  std::set<std::uint64_t> keys;
  std::uint64_t line = 0;
  for (const ListedImage& image : file.images) {
    invariant(image.label >= 0 && image.label < classes, "a label is no class");
    invariant(!image.path.empty() && keys.insert(image.key).second, "a path or a key is bad");
    invariant(std::exchange(line, image.line) < image.line, "the lines are out of order");
    invariant(image.subset.has_value() == file.images[0].subset.has_value(), "a subset is missing");
  }
}

void check_round_trip(const LabelFile& file) {
  std::string text = "path,label\n";
  for (const ListedImage& image : file.images) {
    text += fmt::format("\"{}.jpg\",{}\n", boost::replace_all_copy(image.path, "\"", "\"\""),
                        image.label);
  }
  // Paths that are full of other separators may be refused, but never misread.
  allow_refusal([&] {
    const auto same = [](const ListedImage& before, const ListedImage& after) {
      return after.path == before.path + ".jpg" && after.label == before.label;
    };
    invariant(std::ranges::equal(file.images, parse(text).images, same), "a row changed");
  });
}

}  // namespace
}  // namespace paceline::test

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  using namespace paceline::test;
  allow_refusal([&] {
    const paceline::LabelFile file = parse({reinterpret_cast<const char*>(data), size});
    check(file);
    check_round_trip(file);
  });
  return 0;
}
