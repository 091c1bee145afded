// Runs that start from the weights of another, or save weights beside another's.

#include <fmt/core.h>

#include <algorithm>

#include "common/base/json.h"
#include "common/run/checkpoint_folder.h"
#include "common/tensor/safetensors.h"
#include "tests/support/catch.h"
#include "tests/support/temp_dir.h"
#include "tests/support/words.h"
#include "tests/worker/data/sample_files.h"
#include "worker/device/cpu/cpu_device.h"
#include "worker/train/training_run.h"

namespace paceline::test {
namespace {

namespace fs = std::filesystem;

constexpr const char* kTeach =
    "--network mlp --image-shape 3,4,4 --resize 0 --augment none --rgb-mean 60 --rgb-std 20 "
    "--batch-size 4 --optimizer adam --lr 0.003 --num-epochs 12 ";

// Runs of a lone worker on images whose class, 'a' to 'd', is the bright row in their middle. In
// its flags, @ stands for the folder.
struct Workshop {
  static Bytes image(char name, int variant) {
    constexpr ImageShape kShape{1, 8, 8};
    Bytes pixels(kShape.size(), 255);
    for (int y = 2; y < 6; ++y) {
      std::fill_n(&pixels[y * 8 + 2], 4, (y - 2 == name - 'a' ? 100 : 40) + variant);
    }
    return encode_png(kShape, pixels);
  }

  void put(const std::string& set, const std::string& classes, int count = 4, int first = 0) const {
    for (const char name : classes) {
      for (int i = 0; i < count; ++i) {
        write_bytes(folder / fmt::format("{}/{}/{}.png", set, name, i), image(name, first + i));
      }
    }
  }

  // Labels are the places in `classes`, from `first` on.
  void put_records(const std::string& file, const std::string& classes, int first = 0) const {
    std::vector<ImageRecord> records;
    for (std::size_t i = 0; i < 4 * classes.size(); ++i) {
      const std::size_t label = first + i / 4;
      records.push_back(
          {static_cast<float>(label), image(classes[i / 4], static_cast<int>(i % 4))});
    }
    write_recordio(folder / file, records);
  }

  // Returns the summary.
  Json run(const std::string& line, const std::string& out = "out") const {
    Words all = words(line + " --compute-threads 1 --data-nthreads 1");
    for (std::string& word : all) {
      if (word.starts_with('@')) word = folder / word.substr(1);
    }
    const Flags flags = *parse_flags(all);
    if (flags.checkpoints.resume.empty()) fs::remove_all(folder / out);
    fs::create_directories(folder / out);
    const auto device = make_cpu_device({});
    KVStore store({.run_directory = folder / out, .checkpoints = flags.checkpoints});
    run_training(flags, store, [&](int /*threads*/) { return std::vector{device.get()}; });
    return read_json(folder / out / "summary.json");
  }

  void teach(const std::string& more = "--data-train @abc") const { run(kTeach + more, "model"); }

  double accuracy(const std::string& line) const {
    return run("--num-epochs 0 " + line).at("val_accuracy");
  }

  // As another program would save them.
  void copy_tensors(const char* from, const char* to) const {
    const SafetensorsReader file(folder / from);
    std::vector<TensorHeader> tensors = file.tensors();
    std::erase_if(tensors, [](const TensorHeader& tensor) { return tensor.dtype != "F32"; });
    std::vector<float> values;
    write_safetensors(folder / to, tensors, [&](std::size_t index) {
      values = file.read_floats(tensors[index].name);
      return std::as_bytes(std::span(values));
    });
  }

  Json names() const { return read_json(folder / "out/model.json").at("class_names"); }

  Workshop() {
    put("abc", "abc");
    put("val", "abc", 2, 1);
  }

  TempDir folder;
};

TEST_CASE_METHOD(Workshop, "weights in any form bring their preprocessing and their classes") {
  write_text(folder / "order", "c\na\nb\n");
  put("bc", "bc");
  teach(
      "--data-train @abc --data-val @bc --class-names @order --model-prefix @saved/net "
      "--save-period 12 --label-smoothing 0.2");
  const double trained = read_json(folder / "model/summary.json").at("val_loss");
  const auto loss = [&](const std::string& line) {
    return run("--num-epochs 0 --data-val @bc " + line).at("val_loss").get<double>();
  };
  const std::string checkpoint = CheckpointFolder(folder / "model").list().front();
  fs::copy_file(folder / "model/model.safetensors", folder / "model/copy.safetensors");
  fs::copy_file(folder / "model/model.safetensors", folder / "alone.safetensors");
  fs::copy_file(fs::path(checkpoint) / "model.safetensors", folder / "saved/model.safetensors");
  fs::copy_file(folder / "saved/net-0012.params", folder / "model/bare-0012.params");
  for (const std::string& source :
       Words{"--init-from @model", "--init-from @model/model.safetensors",
             "--init-from @model/copy.safetensors", "--init-from " + checkpoint,
             "--init-from @alone.safetensors", "--init-from @saved/model.safetensors",
             "--init-from @model/bare-0012.params", "--init-from @saved/net-0012.params",
             "--model-prefix @saved/net --load-epoch 12"}) {
    CAPTURE(source);
    CHECK(loss(source) == Approx(trained));
  }
  CHECK(accuracy("--init-from @model --data-val @bc") == 1);
  CHECK(loss("--init-from @model --rgb-std 60") != Approx(trained));
  CHECK(loss("--init-from @model --resize 4") != Approx(trained));
}

TEST_CASE_METHOD(Workshop, "fine-tuning keeps each class at its output or moves the output") {
  write_text(folder / "order", "c\na\nb\n");
  teach("--data-train @abc --class-names @order");
  const std::string tune = "--init-from @model --lr 0 --num-epochs 1 --data-val @val ";
  put("bc", "bc");
  for (const char* data : {"--data-train @abc", "--data-train @bc"}) {
    CHECK(run(tune + data)["val_accuracy"] == 1);
    CHECK(names() == Json{"c", "a", "b"});
  }
  write_text(folder / "order", "b\nc\na\n");
  CHECK(run(tune + "--data-train @abc --class-names @order")["val_accuracy"] == 1);
  CHECK(names() == Json{"b", "c", "a"});

  put("abd", "abd");
  const std::string other = "--init-from @model --num-epochs 1 --data-train @abd ";
  CHECK_THROWS_WITH(run(other), Says("'d'") && Says("--new-classifier"));
  write_text(folder / "order", "a\nb\nd\n");
  CHECK_THROWS_WITH(run(other + "--class-names @order"), Says("makes 'a' class 0"));
  CHECK(run(other + "--new-classifier")["settings"]["pixels"] ==
        "mean 60, 60, 60; deviation 20, 20, 20");
  CHECK(names() == Json{"a", "b", "d"});
}

TEST_CASE_METHOD(Workshop,
                 "the offset of numbered labels is inherited, also from the first release") {
  put_records("all.rec", "abc", 1);
  put_records("some.rec", "ab", 1);
  teach("--data-train @all.rec --label-offset -1");
  CHECK(accuracy("--init-from @model --data-val @some.rec") == 1);
  Json model = read_json(folder / "model/model.json");
  model.erase("label_offset");
  model["preprocessing"].erase("images_had_input_size");
  write_text(folder / "model/model.json", to_line(model));
  CHECK(accuracy("--init-from @model --data-val @some.rec") == 1);
}

TEST_CASE_METHOD(Workshop, "a resume needs neither the first weights nor their description") {
  write_text(folder / "order", "c\na\nb\n");
  teach("--data-train @abc --class-names @order");
  const std::string tune = "--init-from @model --lr 0 --data-train @abc --data-val @val ";
  run(tune + "--num-epochs 1");
  fs::remove_all(folder / "model");
  CHECK(run(tune + "--num-epochs 2 --resume auto")["val_accuracy"] == 1);
}

TEST_CASE_METHOD(Workshop, "the same images give the same file of weights with or without names") {
  put_records("abc.rec", "abc", 1);
  run(kTeach + std::string("--max-steps 1 --data-train @abc"), "model");
  run(kTeach + std::string("--max-steps 1 --data-train @abc.rec --label-offset -1"));
  CHECK((read_bytes(folder / "out/model.safetensors") ==
         read_bytes(folder / "model/model.safetensors")));
}

TEST_CASE_METHOD(Workshop, "a run that sorted numbered folders as text goes on in that order") {
  for (const char* set : {"abc", "val"}) {
    for (const auto& [name, number] : {std::pair("a", "2"), {"b", "9"}, {"c", "10"}})
      fs::rename(folder / set / name, folder / set / number);
  }
  write_text(folder / "order", "10\n2\n9\n");
  const std::string line = kTeach + std::string("--data-train @abc --data-val @val --resume auto ");
  run(line + "--class-names @order --max-steps 1");
  run(line + "--max-steps 2");
  CHECK(run(line)["val_accuracy"] == 1);
  CHECK(names() == Json{"10", "2", "9"});
  fs::copy_file(folder / "out/model.safetensors", folder / "alone.safetensors");
  CHECK(accuracy("--init-from @alone.safetensors --data-val @val") == 1);
}

TEST_CASE_METHOD(Workshop, "a description is not taken for that of other weights") {
  teach();
  const std::string untaught = "--data-train @abc --max-steps 0 --image-shape 3,4,4 --network ";
  run(untaught + "mlp");
  copy_tensors("out/model.safetensors", "model/alike.safetensors");
  fs::copy_file(folder / "out/model.safetensors", folder / "model/ours.safetensors");
  run(untaught + "convnet");
  copy_tensors("out/model.safetensors", "model/unlike.safetensors");
  const auto pixels = [&](const std::string& line) {
    return run(untaught + line)["settings"]["pixels"].get<std::string>();
  };
  CHECK_THAT(pixels("convnet --init-from @model/unlike.safetensors"), Says("58.393"));
  CHECK_THAT(pixels("mlp --init-from @model/ours.safetensors"), Says("58.393"));
  const std::string alike = "mlp --init-from @model/alike.safetensors";
  CHECK_THROWS_WITH(pixels(alike), Says("describes other weights") && Says("alike.json"));
  CHECK_THAT(pixels(alike + " --rgb-std 7"), Says("mean 123.68"));
  fs::copy_file(folder / "model/model.json", folder / "model/alike.json");
  CHECK_THAT(pixels(alike), Says("mean 60"));

  write_text(folder / "model/model.json", R"({"format": "layers-model"})");
  CHECK_THAT(pixels("mlp --init-from @model"), Says("mean 60"));
  fs::resize_file(folder / "model/alike.json", 200);
  CHECK_THROWS_WITH(pixels(alike), Says("alike.json") && Says("not JSON"));
}

TEST_CASE_METHOD(Workshop, "params are MXNet's by their symbol file and else must be told") {
  run("--network mlp --image-shape 3,4,4 --resize 0 --augment none --rgb-std 1 --lr 0.0001 "
      "--optimizer adam --batch-size 4 --num-epochs 1 --data-train @abc --data-val @val "
      "--model-prefix @net",
      "model");
  const double loss = read_json(folder / "model/summary.json").at("val_loss");
  // MXNet has since written over a file of ours.
  run(kTeach + std::string("--data-train @abc --num-epochs 1 --model-prefix @mx"));
  fs::copy_file(folder / "net-0001.params", folder / "mx-0001.params",
                fs::copy_options::overwrite_existing);
  const std::string line =
      std::string("--network mlp --image-shape 3,4,4 --data-val @val ") + "--num-epochs 0 " +
      GENERATE("--init-from @mx-0001.params", "--model-prefix @mx --load-epoch 1");
  CHECK_THROWS_WITH(run(line), Says("--rgb-std 1,1,1"));
  write_text(folder / "mx-symbol.json", "{}");
  CHECK(run(line)["val_loss"].get<double>() == Approx(loss));
}

TEST_CASE_METHOD(Workshop, "a damaged checkpoint is not exchanged for an older one") {
  teach();
  fs::remove(folder / "model/model.safetensors");
  const std::vector<fs::path> kept = CheckpointFolder(folder / "model").list();
  fs::resize_file(kept.at(0) / "model.safetensors", 5);
  CHECK_THROWS_WITH(accuracy("--init-from @model --data-val @val"),
                    Says("is damaged") && Says("--init-from " + kept.at(1).string()));
}

TEST_CASE_METHOD(Workshop, "params are replaced only by the run that wrote them") {
  const std::string line = kTeach + std::string("--data-train @abc --model-prefix @net ");
  run(line + "--num-epochs 3", "model");
  const Bytes saved = read_bytes(folder / "net-0003.params");
  for (const char* more : {"--seed 1", "--save-period 3", "--load-epoch 2"}) {
    CHECK_THROWS_WITH(run(line + more), Says("would replace") && Says(".params"));
    CHECK(CheckpointFolder(folder / "out").list().empty());
  }
  CHECK((read_bytes(folder / "net-0003.params") == saved));
  const fs::path second = CheckpointFolder(folder / "model").list().at(1);
  run(line + "--num-epochs 3 --lr 0 --resume " + second.string(), "fork");
  CHECK((read_bytes(folder / "net-0003.params") != saved));
  CHECK_NOTHROW(run(line + "--num-epochs 4 --load-epoch 3"));

  // What is left of removed weights is no obstacle, and a user's own file is.
  fs::remove(folder / "net-0004.params");
  CHECK_NOTHROW(run(line + "--num-epochs 4 --load-epoch 3"));
  write_text(folder / "net-0005.json", "mine");
  CHECK_THROWS_WITH(run(line + "--load-epoch 4"), Says("net-0005.json"));
  CHECK_THROWS_WITH(run(line + "--model-prefix @net-0005.json/x"), Says("cannot create"));
}

TEST_CASE_METHOD(Workshop, "a log of samples is appended to no other kind of file") {
  const std::string line = kTeach + std::string("--data-train @abc --max-steps 1 --log-samples ");
  run(line + "@log");
  const std::uintmax_t once = fs::file_size(folder / "log");
  run(line + "@log");
  CHECK(fs::file_size(folder / "log") == 2 * once);
  write_text(folder / "notes", "mine");
  CHECK_THROWS_WITH(run(line + "@notes"), Says("no log of samples"));
  CHECK(fs::file_size(folder / "notes") == 4);
}

TEST_CASE_METHOD(Workshop, "a resume refuses other images and a forgotten flag until told") {
  const std::string line = kTeach + std::string("--num-epochs 2 --resume auto ");
  run(line + "--data-train @abc --wd 0.1 --max-steps 1");
  fs::copy(folder / "abc", folder / "copy", fs::copy_options::recursive);
  put("other", "abc", 4, 5);
  CHECK_THROWS_WITH(run(line + "--data-train @other --wd 0.1"), Says("other images"));
  CHECK_THROWS_WITH(run(line + "--data-train @abc"), Says("It had --wd 0.1"));
  CHECK(run(line + "--data-train @copy --wd 0.1 --max-steps 2")["steps"] == 2);
  CHECK(run(line + "--data-train @other --max-steps 3 --allow-changes")["steps"] == 3);
  CHECK(run(line + "--data-train @other")["steps"] == 6);
}

TEST_CASE_METHOD(Workshop, "validation takes training files only if they are named outright") {
  put_records("shards/part-0.rec", "abc");
  put_records("shards/part-1.rec", "bca");
  const std::string line = kTeach + std::string("--max-steps 1 --data-train @shards --data-val ");
  CHECK_THROWS_WITH(run(line + "@shards"), Says("no files named for validation"));
  CHECK_THROWS_WITH(run(line + "@shards/part-1.rec"), Says("both take"));
  CHECK(run(line + "@shards/*.rec")["val_samples"] == 24);
}

TEST_CASE_METHOD(Workshop, "validation stops when it has lost more than a few of its images") {
  put("many", "abc", 20);
  const auto spoil = [&](int i) {
    write_text(folder / fmt::format("many/{}/{}.png", "abc"[i % 3], i / 3), "");
  };
  for (int i = 0; i < 10; ++i) spoil(i);
  const std::string line = kTeach + std::string("--max-steps 1 --data-train @abc --data-val @many");
  CHECK(run(line)["val_samples"] == 50);
  spoil(10);
  CHECK_THROWS_WITH(run(line), Says("could not use 11 of its 60 images"));
  CHECK(run(line + " --max-bad-samples 11")["val_samples"] == 49);
}

TEST_CASE_METHOD(Workshop, "a loss that is not finite ends the run") {
  // The weights stay finite, and the logits do not.
  run(kTeach + std::string("--data-train @abc --max-steps 1 --lr 1e20 --wd 0"), "model");
  CHECK_THROWS_WITH(accuracy("--init-from @model --data-val @val"),
                    Says("validation loss is a NaN"));
  CHECK_THROWS_WITH(run("--init-from @model --data-train @abc --max-steps 1 --loss-scale 1024"),
                    Says("loss of step 0 is a NaN"));
}

}  // namespace
}  // namespace paceline::test
