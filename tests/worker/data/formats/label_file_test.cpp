#include "worker/data/formats/label_file.h"

#include <fmt/core.h>

#include "common/base/random.h"
#include "tests/support/catch.h"
#include "tests/support/temp_dir.h"
#include "tests/worker/data/sample_files.h"

namespace paceline::test {
namespace {

struct LabelTexts {
  LabelFile read(const std::string& text, const char* name = "labels.csv") const {
    write_text(dir / name, text);
    return read_label_file(InputFile(dir / name));
  }

  // Such as "a.jpg=cat b.jpg=dog", with #3 for a label that is a number.
  std::string rows(const std::string& text, const char* name = "labels.csv") const {
    const LabelFile file = read(text, name);
    std::string all;
    for (const ListedImage& image : file.images) {
      all += (all.empty() ? "" : " ") + image.path + "=" +
             (file.class_names.empty() ? fmt::format("#{}", image.label)
                                       : file.class_names[image.label]);
    }
    return all;
  }

  TempDir dir;
};

TEST_CASE_METHOD(LabelTexts, "lines of a path and a label may have spaces in both") {
  CHECK(rows("2019 my trip.jpg 3\nx/b,c.png\t0\nd.JPG  +1.0 \n") ==
        "2019 my trip.jpg=#3 x/b,c.png=#0 d.JPG=#1");
  CHECK(rows("a b.jpg hot dog\nc.jpg dog\n") == "a b.jpg=hot dog c.jpg=dog");
  CHECK(rows("cat a b.jpg\ndog c.jpg\n") == "a b.jpg=cat c.jpg=dog");
  CHECK(rows("# made by hand\n\"a b\" 1\nc 0\n") == "a b=#1 c=#0");
  CHECK(rows("a,1.jpg 1\nb,2.jpg 0\n") == "a,1.jpg=#1 b,2.jpg=#0");
}

TEST_CASE_METHOD(LabelTexts, "the columns of a table are found by their names or their content") {
  for (const char* text : {
           "id,breed,age\n7,dog,3\n8,cat,3\n",
           "Label;Image ID\ndog;7\ncat;8\n",
           ",id,width,class\n5,7,64,dog\n2,8,32,cat\n",
           "Unnamed: 0,id,breed\n5,7,dog\n2,8,cat\n",
           "id,image_name,target,note\n0,7,dog,\"two\nlines, \"\"quoted\"\"\"\n1,8,cat\n",
           "sep=;\nPets of 2024;;\n;;\nid;label;\n7;dog;\n;;\nid;label;\n8;cat;\n",
           "\tid\tlabel\n0\t7\tdog\n1\t8\tcat\n",
           "7,dog\n8,cat\n",
           "0,7,dog\n1,8,cat\n",
           "id,label,split\n7,dog,test\n8,cat,test\n",
       }) {
    CAPTURE(text);
    CHECK(rows(text) == "7=dog 8=cat");
  }
  for (const char* text :
       {"Bild,Art\na.jpg,1\nb.jpg,0\n", ",0,1\n0,a.jpg,1\n1,b.jpg,0\n", "1.0|a.jpg\n0.0|b.jpg\n",
        "Image,Id\na.jpg,1\nb.jpg,0\n", "mask,image,label\nm.png,a.jpg,1\nn.png,b.jpg,0\n"}) {
    CAPTURE(text);
    CHECK(rows(text) == "a.jpg=#1 b.jpg=#0");
  }
  CHECK(rows("a.JPEG\tn02\t0\t0\t9\t9\nb.JPEG\tn01\t1\t2\t8\t7\n") == "a.JPEG=n02 b.JPEG=n01");
}

TEST_CASE_METHOD(LabelTexts,
                 "names are numbered in sorted order unless numbers stand beside them") {
  using Names = std::vector<std::string>;
  CHECK(read("a.jpg,dog\nb.jpg,\"tench, Tinca\"\nc.jpg,Z\nd.jpg,z\n").class_names ==
        Names{"Z", "dog", "tench, Tinca", "z"});
  CHECK(read("a.jpg,café\nb.jpg,cafe\u0301\n").class_names == Names{"café"});
  const std::string both = "file,class_name,class_id\na.jpg,cat,1\nb.jpg,dog,0\nc.jpg,cat,1\n";
  CHECK(read(both).class_names == Names{"dog", "cat"});
  CHECK(read("file,label,class\na.jpg,2,cat\nb.jpg,1,dog\n").class_names == Names{"dog", "cat"});
  CHECK(read("a.jpg,Pear\nb.jpg,Pear 2\n").class_names == Names{"Pear", "Pear 2"});
  CHECK(rows(both) == "a.jpg=cat b.jpg=dog c.jpg=cat");
}

TEST_CASE_METHOD(LabelTexts, "a first row whose class comes again is no header") {
  CHECK(rows("a,class1\nb,class2\nc,class1\n") == "a=class1 b=class2 c=class1");
  CHECK(rows("9f,cat\n17,dog\n3c,cat\n") == "9f=cat 17=dog 3c=cat");
}

TEST_CASE_METHOD(LabelTexts, "texts that never repeat are classes only if they are called labels") {
  std::string boxes;
  for (int i = 0; i < 50; ++i) boxes += fmt::format("{0},n0{1} {0} 0 99 99\n", i, i % 2);
  CHECK_THROWS_WITH(read("ImageId,PredictionString\n" + boxes), Says("50 different texts"));
  CHECK(read("ImageId,label\n" + boxes).class_names.size() == 50);
}

TEST_CASE_METHOD(LabelTexts, "a table reads the same however it was saved") {
  Random random(3);
  const auto pick = [&](std::initializer_list<const char*> choices) {
    return std::string(choices.begin()[random.below(choices.size())]);
  };
  for (int round = 0; round < 400; ++round) {
    const std::string separator = pick({",", ";", "\t", "|", " ", ", ", " ; "});
    const std::string quote = pick({"", "\""});
    const std::string end = pick({"\n", "\r\n", "\r", "\n\n", " \r\n"});
    const bool swapped = random.below(2) == 0;
    const auto line = [&](const std::string& image, const std::string& label) {
      return fmt::format("{0}{2}{0}{1}{0}{3}{0}{4}", quote, separator, swapped ? label : image,
                         swapped ? image : label, end);
    };
    std::string text = pick({"", "\xEF\xBB\xBF", "\n"});
    if (random.below(2) == 0) text += line(pick({"path", "IMAGE_ID"}), pick({"label", "Class"}));
    text += line("é a.jpg", "2") + line("b.png", "0") + line("x/c.jpg", "2");
    CAPTURE(text);
    REQUIRE(rows(text) == "é a.jpg=#2 b.png=#0 x/c.jpg=#2");
  }
}

TEST_CASE_METHOD(LabelTexts, "a label file that could be misread is refused for its cause") {
  const auto [text, cause] = GENERATE(table<std::string, std::string>({
      {"id,label,category\n1,cat,pet\n2,dog,pet\n", "may be the label: 'label' and 'category'"},
      {"image,healthy,rust\na,1,0\nb,0,1\n", "may be the label: 'healthy' and 'rust'"},
      {"a.jpg 1 0\nb.jpg 0 1\n", "may be the label: column 2 and column 3"},
      {"left,right,label\na.jpg,b.jpg,1\n", "may be the image: 'left' and 'right'"},
      {"label,pixel0,pixel1,pixel2\n1,0,0,9\n2,0,5,9\n", "no column of image files"},
      {"a.jpg\nb.jpg\n", "no column of labels"},
      {"id,label\na,cat\nb,dog\nc,cat dog\n", "line 4 of"},
      {"id,Target\na,16 0\nb,7\n", "several labels, '16 0'"},
      {"a.jpg,cat;dog\nb.jpg,cow\n", "several labels"},
      {"id,label\na,\"['cat']\"\n", "several labels"},
      {"image_name,tags\na,haze primary\n", "several labels"},
      {"id,label\na,cat\nb,cat,dog\n", "has 3 fields, and the header 2"},
      {"id,label,size\na,cat,1\nb,,1\n", "has no label"},
      {"id,label,size\na,,1\nb,,2\n", "has no label"},
      {"a.jpg 1\nb.jpg\nc.jpg 0\n", "'b.jpg' lacks its image or its label"},
      {"a.jpg,cat\nb.jpg,NA\n", "no label, only 'NA'"},
      {"a.jpg,1\nb.jpg,0\nc.jpg,nan\nd.jpg,nan\n", "no label, only 'nan'"},
      {"a.jpg,1\nb.jpg,O\nc.jpg,0\n", "the other lines have numbers"},
      {"a.jpg,1\nb.jpg,-1\n", "the label '-1'"},
      {"a.jpg,1.5\n", "the label '1.5'"},
      {"a.jpg,cat\nb.jpg,Cat\n", "differ only in letter case"},
      {"a.jpg,hot dog\nb.jpg,hot_dog.\n", "in punctuation"},
      {"image label note\na.jpg cat tabby\n", "only 2 of 3 fields"},
      {"a.jpg 0,\nb.jpg 1,\n", "several labels"},
      {"id,label,split\na,cat,0\nb,dog,1\n", "Write train, val or test"},
      {"id,label\na,\"cat\nb,dog\n", "opens a quote"},
      {"id,label\na,\"cat\nb,dog\"\n", "A quote may be missing"},
      {"id,label\r\n", "lists no images"},
      {"a.jpg,caf\xE9\n", "is not UTF-8"},
      {std::string(5000, ',') + "x\n", "5001 columns, and the limit is 4096"},
      {std::string(2 << 20, 'x'), "the limit of 1 MiB"},
  }));
  CAPTURE(text.substr(0, 100));
  CHECK_THROWS_WITH(read(text), Says(cause));
}

}  // namespace
}  // namespace paceline::test
