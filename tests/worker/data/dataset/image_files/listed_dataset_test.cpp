#include <fmt/core.h>

#include <algorithm>

#include "tests/support/catch.h"
#include "tests/support/temp_dir.h"
#include "tests/worker/data/contents.h"

namespace paceline::test {
namespace {

struct Listed {
  // Each file holds its own path.
  void put(std::initializer_list<const char*> paths) const {
    for (const char* path : paths) write_text(dir / path, path);
  }

  std::unique_ptr<Dataset> open(const char* name, const std::string& text,
                                Split split = Split::kTraining) const {
    write_text(dir / name, text);
    return open_dataset(DataSource{.path = dir / name, .split = split, .skip_damaged = true});
  }

  // Such as "a.jpg=0 b.jpg=1".
  static std::string samples(const Dataset& data) {
    std::string all;
    for (std::uint64_t sample = 0; sample < data.size(); ++sample) {
      const Bytes bytes = image_of(data, sample);
      all += fmt::format("{}{}={}", sample > 0 ? " " : "", std::string(bytes.begin(), bytes.end()),
                         data.label(sample));
    }
    return all;
  }

  TempDir dir;
};

TEST_CASE_METHOD(Listed, "each form of label file gives the samples of the same class folders") {
  const bool numbered = GENERATE(false, true);
  std::string lines;
  std::string table = "label,size,id\n";
  std::string annotations;
  std::string keyed;
  std::vector<std::string> names;
  for (int i = 0; i < 12; ++i)
    names.push_back(fmt::format(fmt::runtime(numbered ? "{}" : "n{}"), i));
  std::ranges::sort(names);
  int key = 0;
  for (const std::string& name : names) {
    for (const std::string& id : {name + " a", name + " b"}) {
      write_text(dir / "folders" / name / (id + ".JPEG"), id);
      write_text(dir / "val/images" / (id + ".JPEG"), id);
      lines += fmt::format("images/{}.JPEG {}\n", id, name);
      table += fmt::format("{},64,{}\n", name, id);
      annotations += fmt::format("{}.JPEG\t{}\t0\t1\t8\t9\n", id, name);
      keyed += fmt::format("{}\t{}.000000\t{}.JPEG\n", key++, name, id);
    }
  }
  const auto folders = open_dataset(dir / "folders");
  const auto same = [&](const Dataset& data) {
    return samples(data) == samples(*folders) &&
           data.image_fingerprint() == open("again.txt", lines)->image_fingerprint();
  };
  CHECK(same(*open("val/lines.txt", lines)));
  CHECK(same(*open("val/table.csv", table)));
  if (numbered) {
    CHECK(same(*open("val/keyed.lst", keyed)));
  } else {
    CHECK(open("val/val_annotations.txt", annotations)->info().class_names == names);
    CHECK(same(*open_dataset(dir / "val")));
  }
}

TEST_CASE_METHOD(Listed, "the images of a label file are found in the one folder that has them") {
  put({"train/train/1.jpg", "train/train/2.png", "test/1.jpg", "test/2.jpg"});
  const std::string text = "id,label\n1,a\n2,b\n";
  CHECK(samples(*open("trainLabels.csv", text)) == "train/train/1.jpg=0 train/train/2.png=1");
  CHECK(samples(*open("test.csv", text)) == "test/1.jpg=0 test/2.jpg=1");
  CHECK(samples(*open("meta/a.txt", "test/1.jpg 4\n")) == "test/1.jpg=4");
  CHECK_THROWS_WITH(open("labels.csv", text), Says("may list the images of") && Says("--root"));
  CHECK_THROWS_WITH(open("other.csv", "x.jpg,1\n"), Says("such as 'x.jpg' in line 1"));
  std::filesystem::remove(dir / "test/1.jpg");
  std::filesystem::remove(dir / "test/2.jpg");
  CHECK_THROWS_WITH(open("test.csv", text), Says("may list the images of"));
}

TEST_CASE_METHOD(Listed, "a path from Windows or macOS finds its file unless two would fit") {
  put({"Café/A.JPG", "b.jpg", "B.jpg", "c.jpg", "c.png"});
  CHECK(samples(*open("a.txt", "cafe\u0301\\a.jpg 0\n./b 1\nB 2\n")) ==
        "Café/A.JPG=0 b.jpg=1 B.jpg=2");
  CHECK(samples(*open("a.txt", "/Café/A.JPG 0\n/b 1\n")) == "Café/A.JPG=0 b.jpg=1");
  CHECK_THROWS_WITH(open("a.txt", "c 0\n"), Says("c.jpg or for c.png"));
}

TEST_CASE_METHOD(Listed, "images that are missing or unlisted or repeated are counted and named") {
  put({"a.jpg", "b.jpg", "extra.jpg", "notes.md"});
  const auto data = open("a.csv", "a.jpg,0\nb.jpg,1\ngone.jpg,1\n./a.jpg,0\n");
  CHECK(samples(*data) == "a.jpg=0 b.jpg=1");
  CHECK_THAT(data->info().damaged.at(0).location, Says("gone.jpg (line 3 of"));
  CHECK(data->info().unused.count == 2);
  CHECK_THAT(data->info().warnings.at(0), Says("does not list 1 image") && Says("extra.jpg"));
  CHECK_THAT(data->info().warnings.at(1), Says("line 4. Each image is used once"));
  CHECK(samples(*open("a.lst", "0\t1\ta.jpg\n1\t1\ta.jpg\n")) == "a.jpg=1 a.jpg=1");

  CHECK_THROWS_WITH(open("a.csv", "a.jpg,0\nb.jpg,0\nA,1\n"), Says("and line 1 in class 0"));
  CHECK_THROWS_WITH(open("a.csv", "a.jpg,0\nb.jpg,1\nTotal,2\n"),
                    Says("no other image of class 2"));
  const DataSource lenient{.path = dir / "a.csv", .skip_damaged = true, .skip_cut_files = true};
  CHECK(open_dataset(lenient)->info().damaged.size() == 1);
  CHECK_THROWS_WITH(open("a.lst", "0\t1\t0\ta.jpg\n"), Says("has 2 labels"));
}

TEST_CASE_METHOD(Listed, "a column of splits gives each split its own rows and the same classes") {
  put({"a.jpg", "b.jpg", "c.jpg"});
  const std::string text =
      GENERATE("file,label,Usage\na.jpg,cat,Training\nb.jpg,dog,train\nc.jpg,dog,test\n",
               "file,label,is_training_image\na.jpg,cat,1\nb.jpg,dog,1\nc.jpg,dog,0\n",
               "file,label,train\na.jpg,cat,True\nb.jpg,dog,True\nc.jpg,dog,False\n",
               "file,label,is_valid\na.jpg,cat,False\nb.jpg,dog,False\nc.jpg,dog,True\n",
               "a.jpg cat train\nb.jpg dog train\nc.jpg dog val\n");
  const auto training = open("a.txt", text);
  const auto validation = open("a.txt", text, Split::kValidation);
  CHECK(samples(*training) == "a.jpg=0 b.jpg=1");
  CHECK(samples(*validation) == "c.jpg=1");
  CHECK(validation->info().unused.count == 2);
  CHECK_FALSE(shared_source(*training, *validation));
  CHECK_THROWS_WITH(open("a.txt", "a.jpg,0,train\na.jpg,0,val\n"), Says("in different splits"));
  CHECK_THROWS_WITH(open("a.txt", "a.jpg,0,test\nb.jpg,1,val\n"), Says("no rows for training"));
}

TEST_CASE_METHOD(Listed,
                 "a folder of images without class folders is refused with its label file") {
  put({"set/images/a.jpg", "set/images/b.jpg"});
  CHECK_THROWS_WITH(open_dataset(dir / "set/images"),
                    Says("no class folders") && Says("a.jpg,cat"));
  write_text(dir / "set/boxes.csv", "image,x,y\na,1,2\nb,3,4\n");
  write_text(dir / "set/truth.csv", "a,cat\nb,dog\n");
  CHECK_THROWS_WITH(open_dataset(dir / "set/images"), Says("label file instead") && Says("truth"));
  CHECK_THROWS_WITH(open_dataset(dir / "set"), Says("truth.csv puts them into 2 classes"));
}

TEST_CASE_METHOD(Listed, "class folders are refused only for a label file that cuts across them") {
  for (int i = 0; i < 12; ++i) write_text(dir / fmt::format("{}/{}.jpg", i % 2, i), "x");
  const auto open_beside = [&](int classes, const DataSource& source) {
    std::string text;
    for (int i = 0; i < 12; ++i) text += fmt::format("{}/{}.jpg,c{}\n", i % 2, i, i % classes);
    write_text(dir / "notes.csv", text);
    return open_dataset(source)->classes();
  };
  CHECK(open_beside(11, {.path = dir.path()}) == 2);
  CHECK(open_beside(4, {.path = dir.path()}) == 2);
  CHECK_THROWS_WITH(open_beside(3, {.path = dir.path()}), Says("into 3 classes"));
  CHECK(open_beside(3, {.path = dir.path(), .class_names = {"0", "1"}, .names_from_user = true}) ==
        2);
}

}  // namespace
}  // namespace paceline::test
