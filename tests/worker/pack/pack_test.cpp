#include <fmt/core.h>

#include <algorithm>

#include "common/base/error.h"
#include "tests/support/catch.h"
#include "tests/support/temp_dir.h"
#include "tests/worker/data/contents.h"
#include "tests/worker/data/pictures.h"
#include "worker/data/formats/recordio.h"
#include "worker/data/image/image_format.h"
#include "worker/data/image/jpeg_decoder.h"
#include "worker/pack/packing.h"

namespace paceline::test {
namespace {

namespace fs = std::filesystem;
using namespace std::string_literals;

struct Packing {
  Bytes put_image(const std::string& path, ImageShape shape = {3, 12, 16}) {
    Bytes file = encode_jpeg(shape, picture(shape, random));
    write_bytes(dir / path, file);
    return file;
  }

  PackResult run() {
    return pack(options, {[](std::string_view /*activity*/, double /*fraction*/) {},
                          [&](const std::string& text) { warnings.push_back(text); }});
  }

  Bytes pack_list(const std::string& text) {
    options.source = dir / "a.lst";
    write_text(options.source, text);
    run();
    return read_bytes(options.output);
  }

  std::unique_ptr<Dataset> packed() const {
    return open_dataset(dir / "out/a.rec", dir / "out/a.idx");
  }

  TempDir dir;
  Random random{1};
  PackOptions options{
      .source = dir / "in", .output = dir / "out/a.rec", .overwrite = true, .threads = 3};
  std::vector<std::string> warnings;
};

TEST_CASE_METHOD(Packing, "class folders pack unchanged and mixed and alike on any threads") {
  const std::vector<std::string> names = {" padded ", "\"quoted\"", "\uFEFFmarked"};
  std::vector<std::pair<int, Bytes>> expected;
  for (int i = 0; i < 90; ++i) {
    Bytes file = put_image(fmt::format("in/{}/{}.jpg", names[i % 3], i));
    // Bytes after the image that look like a marker make a record of several parts.
    file.resize(file.size() / 4 * 4 + 4);
    if (i % 2 == 0) file.insert(file.end(), {0x0A, 0x23, 0xD7, 0xCE});
    write_bytes(dir / fmt::format("in/{}/{}.jpg", names[i % 3], i), file);
    expected.emplace_back(i % 3, file);
  }
  CHECK(run().images == 90);
  const auto data = packed();
  std::vector<std::pair<int, Bytes>> found;
  for (std::uint64_t i = 0; i < data->size(); ++i)
    found.emplace_back(data->label(i), image_of(*data, i));
  CHECK(std::ranges::is_permutation(found, expected));
  CHECK_FALSE(std::ranges::is_sorted(labels_of(*data)));
  CHECK(data->info().class_names == names);

  const Bytes first = read_bytes(options.output);
  options.threads = 1;
  run();
  CHECK(read_bytes(options.output) == first);
}

TEST_CASE_METHOD(Packing, "resizing stores the upright pixels for every EXIF orientation") {
  const ImageShape shape{3, 60, 90};
  const Bytes pixels = picture(shape, random);
  for (int turn = 1; turn <= 8; ++turn) {
    write_bytes(dir / fmt::format("in/a/{}.jpg", turn), turned_jpeg(shape, pixels, turn));
  }
  const Bytes small = put_image("in/b/small.jpg", {3, 20, 20});
  options.shuffle = false;
  options.image = {.resize = 30, .centre_crop = GENERATE(false, true)};
  run();
  const auto data = packed();
  const bool square = options.image.centre_crop;
  const Size size{square ? 30 : 45, 30};
  const Bytes expected =
      reference_resize(shape, pixels, square ? Box{15, 0, 60, 60} : Box{0, 0, 90, 60}, size);
  for (int i = 0; i < 8; ++i) {
    const Bytes file = image_of(*data, i);
    JpegDecoder decoder;
    REQUIRE(decoder.open(file) == size);
    CHECK(decoder.orientation().is_upright());
    CHECK(difference(to_bytes(decoder.decode({0, 0, size.width, 30}, 1, 3)), expected).mean < 3);
  }
  CHECK(image_of(*data, 8) == small);
}

TEST_CASE_METHOD(Packing, "a list reads the same however it was saved") {
  put_image("x/a b.jpg");
  put_image("é.jpg");
  const Bytes clean = pack_list("7\t1.000000\tx/a b.jpg\n3\t0.000000\té.jpg\n");
  CHECK(labels_of(*packed()) == std::vector{1, 0});
  const Bytes index = read_bytes(dir / "out/a.idx");
  CHECK_THAT(std::string(index.begin(), index.end()), Says("7\t0\n3\t"));
  CHECK(pack_list("\xEF\xBB\xBF"
                  "7\t1\tx\\a b.jpg\r\n\r\n \t\r\n3\t0\té.jpg\t\r\n\r\n") == clean);
  CHECK(pack_list("7  1 x/a b.jpg \r3 0 é.jpg") == clean);
  CHECK(pack_list("\"7\"\t\"1\"\t\"x/a b.jpg\"\n3\t0\t" + (dir / "é.jpg").native()) == clean);
  std::string wide = "\xFF\xFE";
  for (const char letter : "7\t1\tx/a b.jpg\r\n3\t0\t\xE9.jpg\r\n"s) wide += {letter, '\0'};
  CHECK_THROWS_WITH(pack_list(wide), Says(".lst is not UTF-8"));
  CHECK(warnings.empty());
}

TEST_CASE_METHOD(Packing, "a list is refused by line for a label that would change or a bad form") {
  put_image("a.jpg");
  pack_list("0\t16777215\ta.jpg\n");
  CHECK(packed()->label(0) == 16777215);
  for (const char* label : {"16777217", "25130987", "1.5", "-1", "nan", "cat"}) {
    CHECK_THROWS_WITH(pack_list("0\t0\ta.jpg\n\n1\t"s + label + "\ta.jpg\n"),
                      Says("line 3 of") && Says(label));
  }
  CHECK_THROWS_WITH(pack_list("1 a.jpg\n"), Says("line 1 of"));
  CHECK_THROWS_WITH(pack_list("4\t0\ta.jpg\n4\t1\ta.jpg\n"), Says("repeats the key 4"));
  CHECK_THROWS_WITH(pack_list("\r\n"), Says("lists no images"));
}

TEST_CASE_METHOD(Packing, "further labels are stored on request and never dropped") {
  const Bytes image = put_image("a.jpg");
  const std::string list = "0\t2\t0.5\t7\ta.jpg\n";
  CHECK_THROWS_WITH(pack_list(list), Says("has 3 labels") && Says("--pack-label"));
  options.label_index = 1;
  CHECK_THROWS_WITH(pack_list(list), Says("has 0.5 at --label-index 1"));
  options.label_index = 2;
  pack_list(list);
  CHECK(packed()->label(0) == 7);
  CHECK(open_dataset(DataSource{.path = options.source, .label_index = 2})->label(0) == 7);
  options.label_index.reset();
  options.all_labels = true;
  pack_list(list);
  Bytes payload;
  read_record(InputFile(options.output), 0, kRecordLimit, payload);
  CHECK(payload.size() - image.size() == 36);
}

TEST_CASE_METHOD(Packing, "a label file packs the images of its root with their class names") {
  const Bytes dog = put_image("far/away/1.jpg");
  put_image("far/away/2.jpg");
  options.source = dir / "labels.csv";
  options.root = dir / "far/away";
  write_text(options.source, "id,breed\n1,dog\n2,cat\n");
  run();
  CHECK(labels_of(*packed()) == std::vector{1, 0});
  CHECK(packed()->info().class_names == std::vector<std::string>{"cat", "dog"});
  CHECK(image_of(*packed(), 0) == dog);
}

TEST_CASE_METHOD(Packing, "raw pixels are packed as images") {
  write_idx(dir / "a-images", {1, 1, 2}, Bytes{1, 2, 3, 4}, Bytes{1, 0});
  options.source = dir / "a-images";
  options.shuffle = false;
  run();
  CHECK(labels_of(*packed()) == std::vector{1, 0});
  CHECK(image_format(image_of(*packed(), 1)) == "PNG");
}

TEST_CASE_METHOD(Packing, "neither the source nor a file of the user's class names is replaced") {
  put_image("a.jpg");
  write_text(dir / "out/a.classes", "cat\r\ndog\r\n");
  const Bytes names = read_bytes(dir / "out/a.classes");
  CHECK_THROWS_WITH(pack_list("0\t1\ta.jpg\n"), Says("would be taken for the class names"));
  options.class_names = dir / "out/a.classes";
  options.overwrite = false;
  const Bytes records = pack_list("0\t1\ta.jpg\n");
  CHECK(read_bytes(dir / "out/a.classes") == names);

  options.overwrite = true;
  options.image.resize = 4;
  options.source = dir / GENERATE("out", "out/../out/a.rec");
  CHECK_THROWS_WITH(run(), Says("a.rec, which is being read"));
  CHECK(read_bytes(options.output) == records);
}

TEST_CASE_METHOD(Packing, "by default neither a class nor over one image in twenty is left out") {
  for (int i = 0; i < 95; ++i) put_image(fmt::format("in/a/{}.jpg", i));
  for (int i = 1; i < 5; ++i) write_text(dir / fmt::format("in/a/bad{}.jpg", i), "");
  write_text(dir / "in/b/bad.jpg", "");
  CHECK_THROWS_WITH(run(), Says("class 'b' would be lost"));
  fs::rename(dir / "in/b/bad.jpg", dir / "in/a/bad0.jpg");
  CHECK(run().skipped == 5);
  write_text(dir / "in/a/0.jpg", "");
  CHECK_THROWS_WITH(run(), Says("more than 5 images"));
  options.max_bad_samples = 6;
  CHECK(run().skipped == 6);
}

TEST_CASE_METHOD(Packing, "damaged images are named and left out until there are too many") {
  for (int i = 0; i < 4; ++i) put_image(fmt::format("in/a/{}.jpg", i));
  Bytes cut = put_image("in/a/cut.jpg", {3, 64, 64});
  cut.resize(cut.size() - 100);
  write_bytes(dir / "in/a/cut.jpg", cut);
  write_text(dir / "in/a/empty.jpg", "");
  options.shuffle = false;
  CHECK(run().skipped == 2);
  CHECK(packed()->size() == 4);
  CHECK_THAT(warnings.at(1), Says("in/a/cut.jpg: the JPEG cannot be decoded"));

  const Bytes before = read_bytes(options.output);
  put_image("in/a/9.jpg");
  options.max_bad_samples = 1;
  CHECK_THROWS_WITH(run(), Says("--max-bad-samples"));
  options.overwrite = false;
  CHECK_THROWS_WITH(run(), Says("--overwrite"));
  CHECK(read_bytes(options.output) == before);
  CHECK(std::distance(fs::directory_iterator(dir / "out"), {}) == 3);
}

TEST_CASE_METHOD(Packing, "a class whose name no list may hold is refused before any work") {
  const auto [name, shown] = GENERATE(table<std::string, std::string>(
      {{"caf\xE9", R"("caf\xe9")"}, {"a\nb", R"("a\nb")"}, {"a\x1B", R"("a\x1b")"}}));
  put_image("in/" + name + "/1.jpg");
  write_text(dir / "in/other/empty.jpg", "");
  CHECK_THROWS_WITH(run(), Says(shown) && Says("Rename its folder"));
  CHECK(warnings.empty());
  CHECK_FALSE(fs::exists(dir / "out"));
  options.output.clear();
  CHECK(run().images == 1);
}

TEST_CASE_METHOD(Packing, "a file of class names numbers the folders") {
  put_image("in/cat/1.jpg");
  options.class_names = dir / "names";
  write_text(options.class_names, "dog\r\ncat\r\nant\r\n");
  run();
  CHECK(packed()->label(0) == 1);
  CHECK(packed()->classes() == 3);
  options.class_names.clear();
  pack_list("0\t5\tin/cat/1.jpg\n");
  CHECK_FALSE(fs::exists(dir / "out/a.classes"));
}

}  // namespace
}  // namespace paceline::test
