#include "worker/data/formats/foreign_files.h"

#include <algorithm>
#include <array>
#include <vector>

#include "common/base/error.h"
#include "common/base/text.h"
#include "worker/data/formats/gzip_stream.h"

namespace paceline {
namespace {

using namespace std::string_view_literals;

struct ForeignRow {
  std::string_view signature;  // or empty
  std::size_t at = 0;
  std::string_view ending;  // or empty
  ForeignFormat format;
};

constexpr std::string_view kFromArrow =
    "Load it with Hugging Face's `datasets` or with pyarrow, and save each row's image as "
    "FOLDER/LABEL/NUMBER.jpg.";
constexpr std::string_view kFromNumpy =
    "Load it with numpy.load, and save each image with Pillow as FOLDER/LABEL/NUMBER.png.";
constexpr ForeignFormat kHdf5{
    "an HDF5 file",
    "Open it with h5py, and save each image with Pillow as FOLDER/LABEL/NUMBER.png."};
constexpr ForeignFormat kMatlab{
    "a MATLAB file",
    "Load it with scipy.io.loadmat, and save each image with Pillow as FOLDER/LABEL/NUMBER.png."};
constexpr ForeignFormat kLmdb{
    "an LMDB database",
    "Read it with the `lmdb` package, and save each image as FOLDER/LABEL/NUMBER.jpg."};
constexpr ForeignFormat kPickle{
    "a Python pickle",
    "For CIFAR, download the binary version, which is read as it is. Otherwise load it in Python, "
    "and save each image as FOLDER/LABEL/NUMBER.png."};
constexpr ForeignFormat kTorch{
    "a file of PyTorch tensors",
    "Weights go to --init-from as .safetensors. Save images as FOLDER/LABEL/NUMBER.png."};
constexpr ForeignFormat kZlib{
    "compressed with zlib",
    "Unpack it with `pigz -dz < IN > OUT`. A TFRecord file is read with GZIP compression or none."};
constexpr ForeignFormat kWebPage{
    "an HTML page", "A download saved an error or a sign-in page. Download the file again."};
constexpr ForeignFormat kXml{
    "XML",
    "If a download saved a server's error, download the file again. For annotations, write "
    "a label file with a path and a class on each line."};
constexpr ForeignFormat kCoco{
    "a COCO annotation file",
    "An image is trained on one class: write a label file with a path and a class on each line."};
constexpr ForeignFormat kJsonText{"JSON",
                                  "Write a label file with a path and a class on each line."};

// The first row whose signature and ending both fit is taken.
constexpr std::array kForeignRows{
    ForeignRow{
        "version https://git-lfs",
        0,
        "",
        {"a Git LFS pointer, and not the file itself", "Fetch the file with `git lfs pull`."}},
    ForeignRow{
        "/annex/objects/",
        0,
        "",
        {"a git-annex pointer, and not the file itself", "Fetch the file with `git annex get`."}},
    ForeignRow{"PAR1", 0, "", {"a Parquet file", kFromArrow}},
    ForeignRow{"ARROW1", 0, "", {"an Arrow file", kFromArrow}},
    ForeignRow{"\xFF\xFF\xFF\xFF", 0, ".arrow", {"an Arrow file", kFromArrow}},
    ForeignRow{"\x89HDF\r\n", 0, "", kHdf5},
    ForeignRow{"MATLAB ", 0, "", kMatlab},
    ForeignRow{"\xDE\xC0\xEF\xBE", 16, "", kLmdb},
    ForeignRow{"\xDE\xC0\xEF\xBE", 0, "", kLmdb},  // its lock file
    ForeignRow{"SQLite format 3",
               0,
               "",
               {"an SQLite database", "Save each image as FOLDER/LABEL/NUMBER.jpg."}},
    ForeignRow{"\x93NUMPY", 0, "", {"a NumPy array", kFromNumpy}},
    ForeignRow{"PK\x03\x04", 0, ".npz", {"a NumPy archive", kFromNumpy}},
    ForeignRow{"PK\x03\x04", 0, ".pt", kTorch},
    ForeignRow{"PK\x03\x04", 0, ".pth", kTorch},
    ForeignRow{"PK\x03\x04", 0, "", {"a zip archive", "Unpack it with `unzip`."}},
    ForeignRow{"7z\xBC\xAF", 0, "", {"a 7-Zip archive", "Unpack it with `7z x`."}},
    ForeignRow{"Rar!\x1A", 0, "", {"a RAR archive", "Unpack it with `unrar x`."}},
    ForeignRow{"\x28\xB5\x2F\xFD", 0, "", {"compressed with zstd", "Unpack it with `unzstd`."}},
    ForeignRow{"\xFD"
               "7zXZ",
               0,
               "",
               {"compressed with xz", "Unpack it with `unxz`."}},
    ForeignRow{"1AY&SY", 4, "", {"compressed with bzip2", "Unpack it with `bunzip2`."}},
    ForeignRow{"\x04\x22\x4D\x18", 0, "", {"compressed with LZ4", "Unpack it with `unlz4`."}},
    ForeignRow{"\x1F\x8B\x08", 0, "", {"compressed with gzip twice", "Unpack it with `gunzip`."}},
    ForeignRow{"\x78\x9C", 0, "", kZlib},
    ForeignRow{"\x78\xDA", 0, "", kZlib},
    ForeignRow{"\x78\x01", 0, "", kZlib},
    ForeignRow{"\x80\x02", 0, "", kPickle},
    ForeignRow{"\x80\x03", 0, "", kPickle},
    ForeignRow{"\x80\x04\x95", 0, "", kPickle},
    ForeignRow{"\x80\x05\x95", 0, "", kPickle},
    ForeignRow{"", 0, ".pkl", kPickle},
    ForeignRow{"", 0, ".pickle", kPickle},
    ForeignRow{"\x83\xAF\x70\xD1\x0D\x88\x4A\x3F",
               0,
               "",
               {"an ArrayRecord file",
                "Have TensorFlow Datasets prepare the data with file_format=\"tfrecord\"."}},
    ForeignRow{"", 0, ".beton", {"an FFCV file", "Give the images that it was written from."}},
    ForeignRow{"",
               0,
               ".mds",
               {"a MosaicML Streaming shard",
                "Read it with the `streaming` package, and save each image as "
                "FOLDER/LABEL/NUMBER.jpg."}},
    ForeignRow{"", 0, ".safetensors", {"a file of weights", "Give it to --init-from."}},
    ForeignRow{
        "\x12\x01\0\0\0\0\0\0"sv, 0, ".params", {"a file of weights", "Give it to --init-from."}},
};

const ForeignFormat* foreign_text(std::string_view start) {
  if (start.starts_with("\xEF\xBB\xBF")) start.remove_prefix(3);
  start.remove_prefix(std::min(start.find_first_not_of(" \t\r\n"), start.size()));
  const std::string text = lower_case(std::string(start));
  const auto has = [&](std::string_view part) { return text.find(part) != std::string::npos; };
  if (text.starts_with('<') && (has("<html") || has("<!doctype html"))) return &kWebPage;
  if (text.starts_with("<?xml") || text.starts_with("<annotation")) return &kXml;
  // A label file may well begin with a name such as [1].jpg.
  const std::size_t second = text.find_first_not_of(" \t\r\n", 1);
  if (second == std::string::npos || (text[0] != '{' && text[0] != '[') ||
      "\"{["sv.find(text[second]) == std::string_view::npos) {
    return nullptr;
  }
  const bool coco = has("\"licenses\"") || has("\"annotations\"") || has("\"categories\"") ||
                    (has("\"images\"") && has("\"file_name\""));
  return coco ? &kCoco : &kJsonText;
}

}  // namespace

const ForeignFormat* foreign_format(const InputFile& file) {
  const std::vector<std::uint8_t> bytes = first_content(file, 4096);
  const std::string_view start(reinterpret_cast<const char*>(bytes.data()), bytes.size());
  if (const ForeignFormat* format = foreign_text(start)) return format;
  const std::string ending = lower_case(file.path().extension());
  for (const ForeignRow& row : kForeignRows) {
    if (start.size() > row.at && start.substr(row.at).starts_with(row.signature) &&
        (row.ending.empty() || row.ending == ending)) {
      return &row.format;
    }
  }
  return nullptr;
}

void refuse_foreign(const InputFile& file) {
  if (const ForeignFormat* format = foreign_format(file)) {
    fail("{} is {}.\n{}", file.path().native(), format->what, format->way_on);
  }
}

}  // namespace paceline
