#include <algorithm>

#include "tests/support/catch.h"
#include "tests/support/temp_dir.h"
#include "tests/worker/data/contents.h"
#include "worker/data/dataset/class_names.h"
#include "worker/data/dataset/relabelled_dataset.h"

namespace paceline::test {
namespace {

struct Matching {
  using Names = std::vector<std::string>;
  using Labels = std::vector<int>;

  static Names numbers(int first, int last) {
    Names names;
    for (int number = first; number <= last; ++number) names.push_back(std::to_string(number));
    return names;
  }

  // The label that each of these class folders gets.
  Labels of_folders(const Names& names) {
    source.path = dir / std::to_string(sets++);
    for (const std::string& name : names) write_text(source.path + "/" + name + "/a.jpg", name);
    const auto data = open_dataset(source);
    Labels labels(names.size());
    for (std::uint64_t sample = 0; sample < data->size(); ++sample) {
      const Bytes name = image_of(*data, sample);
      const auto folder = std::ranges::find(names, std::string(name.begin(), name.end()));
      labels[folder - names.begin()] = data->label(sample);
    }
    return labels;
  }

  Labels of_records(const Labels& labels) {
    std::vector<ImageRecord> records;
    for (const int label : labels) records.push_back({.label = static_cast<float>(label)});
    source.path = dir / "a.rec";
    write_recordio(source.path, records);
    return labels_of(*open_dataset(source));
  }

  TempDir dir;
  int sets = 0;
  DataSource source{.split = Split::kValidation};
};

TEST_CASE_METHOD(Matching, "folders that are all numbers are ordered by value") {
  CHECK(of_folders({"0", "1", "2", "10", "11"}) == Labels{0, 1, 2, 3, 4});
  CHECK(open_dataset(source)->info().class_names == Names{"0", "1", "2", "10", "11"});
  CHECK(of_folders({"2", "10", "x"}) == Labels{1, 0, 2});
}

TEST_CASE_METHOD(Matching, "numbered folders meet numbered classes by value") {
  source.numbered_classes = 12;
  source.split = GENERATE(Split::kTraining, Split::kValidation);
  CHECK(of_folders(numbers(0, 11)) == Labels{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11});
  CHECK(of_folders({"002", "7", "10"}) == Labels{2, 7, 10});
  CHECK_THROWS_WITH(of_folders(numbers(1, 12)), Says("the class '12'") && Says("--class-names"));
  source.label_offset = -1;
  CHECK(of_folders({"1", "12"}) == Labels{0, 11});
  source = {.split = source.split, .numbered_classes = 3};
  CHECK(of_folders(numbers(1, 3)) == Labels{0, 1, 2});
}

TEST_CASE_METHOD(Matching, "numbered records meet classes that are named with numbers by value") {
  source.class_names = numbers(1, 12);
  CHECK(of_records({1, 2, 12}) == Labels{0, 1, 11});
  CHECK_THROWS_WITH(of_records({0, 11}), Says("has label 0") && Says("--label-offset"));
  source.class_names = {"01", "02", "03"};
  CHECK(of_records({0, 1, 2}) == Labels{0, 1, 2});
  source.class_names = {"0", "1", "10", "11", "2"};
  CHECK(of_records({2, 10}) == Labels{4, 2});
  CHECK(of_folders({"2", "10", "011"}) == Labels{4, 2, 3});
  source.names_from_user = true;
  CHECK(of_records({2, 1}) == Labels{2, 1});
}

TEST_CASE_METHOD(Matching, "names on one side are matched by place only if that leaves no doubt") {
  source.numbered_classes = 3;
  CHECK(of_folders({"ant", "bee", "cat"}) == Labels{0, 1, 2});
  CHECK_THROWS_WITH(of_folders({"ant", "cat"}), Says("has 2 classes and the model has 3"));
  source = {.split = Split::kValidation, .class_names = {"ant", "bee", "cat"}};
  CHECK(of_records({2, 0}) == Labels{2, 0});
  CHECK(of_folders({"0", "2"}) == Labels{0, 2});
  CHECK_THROWS_WITH(of_records({0, 1}), Says("unknown which they are"));
  CHECK_THROWS_WITH(of_records({1, 2, 3}), Says("--label-offset -1"));
  source.names_from_user = true;
  CHECK(of_records({0, 1}) == Labels{0, 1});
}

TEST_CASE_METHOD(Matching, "the list beside records tells which folder each label was") {
  write_text(dir / "a.lst", "0\t0\t0/a.jpg\n1\t1\t10/a.jpg\n2\t2\t2/a.jpg\n");
  source.class_names = numbers(0, 11);
  CHECK(of_records({0, 1, 2}) == Labels{0, 10, 2});
  source = {
      .split = Split::kValidation, .numbered_classes = 3, .numbered_sources = {dir / "a.rec"}};
  CHECK(of_folders({"0", "2", "10"}) == Labels{0, 2, 1});
  CHECK_THROWS_WITH(of_folders({"0", "1", "2"}), Says("the folder '1'"));
}

TEST_CASE_METHOD(Matching, "lists that were numbered apart are matched by their folders") {
  write_text(dir / "train.txt", "t/cat/x/a.jpg 1\nt/bee/x/a.jpg 2\nt/ant/x/a.jpg 3\n");
  source.numbered_classes = 3;
  source.numbered_sources = {dir / "train.txt"};
  source.label_offset = -1;
  CHECK(of_folders({"ant", "cat"}) == Labels{2, 0});
  write_text(dir / "a.lst", "0\t1\tant/a.jpg\n1\t2\tcat/a.jpg\n");
  CHECK(of_records({1, 2}) == Labels{2, 0});
  write_text(dir / "a.lst", "0\t1\tants/a.jpg\n1\t2\tcat/a.jpg\n");
  CHECK(of_records({1, 2}) == Labels{0, 1});
  write_text(dir / "a.lst", "0\t1\tant/a.jpg\n1\t2\tant/b.jpg\n");
  CHECK(of_records({1, 2}) == Labels{0, 1});
}

TEST_CASE_METHOD(Matching, "a run of the first release gets class folders without the new images") {
  for (const char* name : {"a/1.JPG", "a/2.jpg_large", "b/3", "b/4.jif", "b/5.webp"}) {
    write_text(dir / name, "\xFF\xD8\xFF");
  }
  const auto data = without_new_images(open_dataset(dir.path()));
  CHECK(labels_of(*data) == Labels{0, 1, 1});
  CHECK(data->describe_sample(2) == dir / "b/5.webp");
  CHECK_THAT(data->info().unused.describe(), Says("2.jpg_large") && Says("4.jif"));
}

TEST_CASE_METHOD(Matching, "names match in any case and Unicode form unless two would") {
  source.class_names = {"café", "Dog", "a", "A", "zebra", "zebra"};
  CHECK(of_folders({"CAFE\u0301", "dog", "A", "a"}) == Labels{0, 1, 3, 2});
  CHECK_THROWS_WITH(of_folders({"Dog", "dog"}), Says("such as 'dog'"));
}

TEST_CASE_METHOD(Matching, "a class that the model lacks is refused and never left out") {
  source.class_names = {"ant", "bee"};
  source.split = GENERATE(Split::kTraining, Split::kValidation);
  source.names_from_user = GENERATE(false, true);
  CHECK_THROWS_WITH(of_folders({"ant", "bee", "cat"}), Says("1 class that") && Says("'cat'"));
  CHECK_THROWS_WITH(of_folders({"dog"}), Says("no class of"));
}

TEST_CASE_METHOD(Matching, "class names that do not cover their records are refused") {
  write_text(dir / "a.classes", "cat\ndog\n");
  CHECK(of_records({1}) == Labels{1});
  CHECK_THROWS_WITH(of_records({2}), Says("a.classes names 2 classes") && Says("label 2"));
}

TEST_CASE_METHOD(Matching, "a header above class names is not taken for class 0") {
  write_text(dir / "names", "Class name\ncat\n");
  CHECK_THROWS_WITH(read_class_names(dir / "names"), Says("looks like a header"));
  write_text(dir / "names", "id,name\n0,cat\n");
  CHECK_THROWS_WITH(read_class_names(dir / "names"), Says("looks like a header"));
  const Names odd = {"label", "# 1", "class1"};
  write_text(dir / "names", class_names_text(odd));
  CHECK(read_class_names(dir / "names") == odd);
}

}  // namespace
}  // namespace paceline::test
