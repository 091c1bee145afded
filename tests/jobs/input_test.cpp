// Whole jobs on the kinds of data that users have.

#include <fcntl.h>
#include <fmt/core.h>

#include <algorithm>

#include "common/base/file_descriptor.h"
#include "tests/jobs/runs.h"
#include "tests/support/catch.h"
#include "tests/support/toy_data.h"
#include "tests/support/words.h"

namespace paceline::test {
namespace {

namespace fs = std::filesystem;

constexpr const char* kSmall = "--network mlp --image-shape 3,16,16 ";

struct Photos {
  // `count` images in each class.
  fs::path put(const std::string& split, const std::vector<std::string>& classes, int count) {
    for (const std::string& name : classes) {
      for (int i = 0; i < count; ++i) {
        write_bytes(runs.folder() / split / name / fmt::format("{}.JPG", i), image(name[0] - 'a'));
      }
    }
    return runs.folder() / split;
  }

  Bytes image(int label) {
    const ImageShape shape{3, 40, 48};
    return encode_jpeg(shape, toy_image(shape, label, random));
  }

  // 20 good images and 3 bad ones.
  fs::path put_dirty() {
    fs::path data = put("dirty", {"a", "b"}, 10);
    Bytes cut = image(0);
    cut.resize(cut.size() - 200);
    write_bytes(data / "a/cut.jpg", cut);
    write_text(data / "a/empty\n.jpg", "");
    write_text(data / "b/page.jpg", "<html>");
    return data;
  }

  Run attempt(const std::string& options, const fs::path& data, const std::string& flags) {
    return runs.collect(Process(runs.train_command(options, data, words(kSmall + flags))).finish());
  }

  Runs runs;
  Random random{1};
};

TEST_CASE_METHOD(Photos, "a sync job finishes on dirty data and names and counts each image once") {
  // With a batch of 1 a worker has whole steps without a sample.
  const fs::path data = put_dirty();
  const Run run = runs.train(
      GENERATE("", "-n 2"), data,
      words(kSmall + std::string("--batch-size 1 --num-epochs 3"), {"--data-val", data}));
  CHECK(run.number("/skipped_samples") == 3);
  CHECK(run.number("/samples") == 60);
  CHECK(run.number("/val_samples") == 20);
  CHECK(run.count("holds the training images") == 1);
  CHECK(run.count("could not use 3 of its 23 images") == 3);
  CHECK_THAT(run.output,
             Says(fmt::format("would be {:.2f}%", run.number("/val_accuracy") * 2000 / 23)));
  CHECK(run.series("skipped", "samples").size() == 3);
  for (const char* name : {"a/cut.jpg: the JPEG", "a/empty\\x0a.jpg: ", "b/page.jpg: it does"}) {
    CHECK(run.count(name) == 1);
  }
}

TEST_CASE_METHOD(Photos, "the budget for damaged samples is that of the whole job") {
  const fs::path data = put_dirty();
  CHECK(attempt("-n 3", data, "--batch-size 8 --num-epochs 1 --max-bad-samples 3").status == 0);
  const Run run = attempt("-n 3", data, "--batch-size 8 --num-epochs 1 --max-bad-samples 2");
  CHECK(run.status == 1);
  CHECK_THAT(run.text("/error"), Says(".jpg: ") && Says("--max-bad-samples is 2"));
  CHECK(run.number("/skipped_samples") == 3);
}

TEST_CASE_METHOD(Photos, "weights do not depend on decoders or on the size of the cache",
                 "[slow]") {
  const fs::path data = put_dirty();
  const auto model = [&](const std::string& flags) {
    const std::string run = "--batch-size 4 --num-epochs 3 --use-imagenet-data-augmentation 1 ";
    return runs.train("-n 2", data, words(kSmall + run + flags)).model_bytes();
  };
  const std::string cached = model("--cache-gb 0.01 --data-nthreads 1");
  CHECK((model("--cache-gb 0.000005 --data-nthreads 7") == cached));
  CHECK((model("--data-nthreads 1") == model("")));
}

TEST_CASE_METHOD(Photos, "class names reach the model and match a smaller validation set") {
  const fs::path training = put("train", {"ant", "bee", "cat", "dö"}, 12);
  const Words validation = {"--data-val", put("val", {"cat", "dö"}, 5)};
  const Run run = runs.train(
      "", training,
      words(kSmall + std::string("--augment none --batch-size 8 --lr 0.01"), validation));
  CHECK(run.number("/val_accuracy") == 1);
  const Bytes bytes = read_bytes(run.directory / "model.json");
  std::string model(bytes.begin(), bytes.end());
  std::erase_if(model, [](char letter) { return letter == ' ' || letter == '\n'; });
  CHECK_THAT(model, Says(R"("class_names":["ant","bee","cat","dö"])"));

  Words again = words(std::string("paceline-worker --num-epochs 0 ") + kSmall, validation);
  again.insert(again.end(), {"--init-from", run.directory / "model.safetensors"});
  CHECK(runs.launch("-n 1", again).number("/val_accuracy") == 1);
}

TEST_CASE_METHOD(Photos, "only the first worker needs the first weights and their description") {
  const Run first = runs.train(
      "", put("train", {"ant", "bee", "cat"}, 12),
      words(kSmall + std::string("--augment none --batch-size 8 --lr 0.01 --rgb-mean 0")));
  const std::string script = R"(exec "$@" --init-from "$0$RANK")";
  fs::rename(first.directory, runs.folder() / "model0");
  const Run run =
      runs.launch("-n 2", {"sh", "-c", script, runs.folder() / "model", program("paceline-worker"),
                           "--num-epochs=0", "--data-val", put("val", {"bee", "cat"}, 3)});
  CAPTURE(run.output);
  CHECK(run.number("/val_accuracy") == 1);
}

TEST_CASE_METHOD(Photos, "a label file trains the weights that the same class folders do") {
  const fs::path folders = put("folders", {"ant", "bee"}, 4);
  std::string table = "id,breed\n";
  for (int i = 0; i < 8; ++i) {
    const char* name = i < 4 ? "ant" : "bee";
    write_bytes(runs.folder() / fmt::format("flat/images/{}.jpg", i),
                read_bytes(folders / name / fmt::format("{}.JPG", i % 4)));
    table += fmt::format("{},{}\n", i, name);
  }
  write_text(runs.folder() / "flat/labels.csv", table);
  const Words flags = words(kSmall + std::string("--batch-size 4 --num-epochs 2"));
  CHECK((runs.train("", runs.folder() / "flat/labels.csv", flags).model_bytes() ==
         runs.train("", folders, flags).model_bytes()));
}

TEST_CASE_METHOD(Photos, "a host whose copy has other images under the same names is found") {
  put("copy0", {"a", "b"}, 2);
  put("copy1", {"a", "b"}, 2);
  const Run run = runs.launch(
      "-n 2", {"sh", "-c", R"(exec "$@" --data-train "$0$RANK")", runs.folder() / "copy",
               program("paceline-worker"), "--network=mlp", "--image-shape=3,16,16"});
  CHECK(run.status == 1);
  CHECK_THAT(run.output, Says("workers disagree") && Says("training hash"));
}

TEST_CASE_METHOD(Photos, "a single class must be asked for and is counted in the singular") {
  const fs::path data = put("train", {"ant"}, 2);
  CHECK_THAT(attempt("", data, "--num-epochs 1").text("/error"), Says("only one class"));
  CHECK_THAT(attempt("", data, "--num-epochs 1 --num-classes 1").output, Says(", 1 class\n"));
}

TEST_CASE_METHOD(Photos, "timing the loader reads every sample and saves no model") {
  std::vector<ImageRecord> records;
  for (int i = 0; i < 50; ++i) records.push_back({static_cast<float>(1 + i % 3), image(0)});
  const fs::path shards = runs.folder() / "shards";
  write_tfrecord(shards / "train-00000-of-00001", records);
  records.resize(9);
  write_tfrecord(shards / "validation-00000-of-00001", records);

  const Run brief = attempt("", shards, "--test-io 1");
  CHECK(brief.number("/samples") == 50);
  CHECK(brief.number("/samples_per_sec") > 0);
  CHECK_THAT(brief.output, Says("pass --label-offset -1"));
  CHECK_FALSE(fs::exists(brief.directory / "model.safetensors"));

  const std::string flags =
      "--test-io 1 --batch-size 2 --num-epochs 2 --disp-batches 5 "
      "--label-offset -1 --kv-store ";
  const Run run = runs.train(
      "-n 3", shards,
      words(kSmall + flags + GENERATE("dist_sync", "dist_async"), {"--data-val", shards}));
  CHECK(run.number("/samples") == 100);
  CHECK(run.number("/val_samples") == 9);
  CHECK_THAT(run.output, Says("Batch [5]\tSpeed: ") && !Says("class 0"));
}

TEST_CASE_METHOD(Photos, "waiting for an index shows progress and outlasts the timeout", "[slow]") {
  const fs::path cache = runs.folder() / "cache";
  write_text(cache / "lock", "");
  FileDescriptor lock(::open((cache / "lock").c_str(), O_RDWR | O_CLOEXEC));
  struct flock whole = {};
  whole.l_type = F_WRLCK;
  REQUIRE(::fcntl(lock.get(), F_OFD_SETLK, &whole) == 0);
  Process job(runs.launch_command(
      "-n 2 --timeout 2 --start-timeout 60",
      words(std::string("env"), {"PACELINE_CACHE_DIR=" + cache.native(), "paceline-worker",
                                 "--test-io", "1", "--data-train", put("train", {"a"}, 3)})));
  job.await_output("Waiting for another process to index");
  await_growth(runs.collect({}).directory, "seconds", 2.5);
  lock = {};
  CHECK(job.finish().status == 0);
}

}  // namespace
}  // namespace paceline::test
