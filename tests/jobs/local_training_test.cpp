// The trainer with --local-steps, in whole jobs.

#include <fmt/core.h>

#include <csignal>

#include "tests/jobs/logging_job.h"
#include "tests/support/toy_data.h"

namespace paceline::test {
namespace {

// With batch norm. An epoch of two workers has 13 steps, so it ends in the middle of a period.
const std::string kLocalConvnet =
    "--network convnet --image-shape 1,8,8 --batch-size 4 --local-steps 5 --wire-dtype int4 ";

TEST_CASE("local steps learn and validate and save the shared weights") {
  Runs runs;
  const auto data = write_toy_idx(runs.folder(), 640);
  const auto held_out = write_toy_idx(runs.folder(), 200);
  const std::string job = GENERATE("", "-n 2 -s 2", "-n 2 -s 2 --min-workers 1");
  CAPTURE(job);
  const Run run = runs.train(job, data,
                             words("--network convnet --image-shape 1,12,12 --batch-size 16 "
                                   "--cpu-devices 2 --num-epochs 4 --local-steps 3 --wire-dtype "
                                   "int4 --clip-grad-norm 5 --data-val",
                                   {held_out}));
  CAPTURE(run.output);
  CHECK(run.number("/val_accuracy") > 0.9);
  CHECK(run.series("epoch", "samples") == std::vector<double>(4, 640));
  CHECK(run.number("/local_steps/period") == 3);
  CHECK(run.text("/local_steps/wire_dtype") == "int4");
  const Run alone = runs.train(
      "", data, words("--num-epochs 0 --init-from", {run.directory, "--data-val", held_out}));
  CHECK(alone.number("/val_loss") == Approx(run.number("/val_loss")).epsilon(1e-4));
}

TEST_CASE("local steps give equal bytes whatever the servers and transport and checkpoints") {
  Runs runs;
  const auto data = write_toy_idx(runs.folder(), 101);
  const std::string flags = kLocalConvnet + "--num-epochs 3 ";
  const Run calm = runs.train("-n 2 -s 1 --keep-checkpoints 0", data, words(flags));
  const Run other = runs.train("-n 2 -s 3 --checkpoint-steps 4 --checkpoint-minutes 0.00001", data,
                               words(flags + "--transport tcp"));
  CHECK(other.count("Saved checkpoint") > 0);
  CHECK((other.model_bytes() == calm.model_bytes()));
}

TEST_CASE("local steps are resumed byte for byte, and also by other workers or by sync", "[slow]") {
  Runs runs;
  const auto data = write_toy_idx(runs.folder(), 101);
  const std::string more = GENERATE("--lr 0.01", "--optimizer adam --loss-scale 16777216");
  CAPTURE(more);
  const auto flags = [&](const std::string& last) {
    return words(kLocalConvnet + more + " --num-epochs 3 " + last + " --data-val", {data});
  };
  const Run calm = train(runs, "-n 2 -s 2", data, flags(""), {});
  Run cut;
  for (const int steps : {13, 22}) {
    CAPTURE(steps);
    cut = train(runs, "-n 2 -s 2", data, flags(fmt::format("--max-steps {}", steps)), {});
    const Run resumed = train(runs, "-n 2 -s 1", data, flags(""), cut.directory);
    CHECK((resumed.model_bytes() == calm.model_bytes()));
    CHECK(resumed.series("validation", "step") == calm.series("validation", "step"));
  }
  const Run again = train(runs, "-n 2 -s 2", data, flags("--max-steps 22"), cut.directory);
  CHECK((again.model_bytes() == cut.model_bytes()));
  for (const char* job : {"-n 3 -s 1", "-n 2 -s 2 --min-workers 1"}) {
    CAPTURE(job);
    const Run resumed = train(runs, job, data, flags(""), cut.directory);
    CHECK(resumed.series("epoch", "samples") == std::vector<double>(3, 101));
    CHECK(resumed.count("had not sent are lost") == 1);
  }
  const std::string sync = "--network convnet --image-shape 1,8,8 --batch-size 4 --num-epochs 3 ";
  CHECK_THROWS_WITH(train(runs, "-n 2", data, words(sync), cut.directory),
                    Says("It had --local-steps 5"));
  const Run synced =
      train(runs, "-n 2", data, words(sync + "--allow-changes 1 --max-steps 30"), cut.directory);
  CHECK(train(runs, "-n 2", data, flags(""), synced.directory).number("/samples") == 303);
}

TEST_CASE("a resume that ends at an earlier epoch validates and saves the settled weights") {
  Runs runs;
  const auto data = write_toy_idx(runs.folder(), 101);
  const Run longer = train(runs, "-n 2 -s 1", data, words(kLocalConvnet + "--num-epochs 2"), {});
  const Run shorter =
      train(runs, "-n 2 -s 1", data, words(kLocalConvnet + "--num-epochs 1 --data-val", {data}),
            longer.directory / "checkpoints/step-00000013");
  const Run alone = runs.train(
      "", data, words("--num-epochs 0 --init-from", {shorter.directory, "--data-val", data}));
  CHECK(alone.number("/val_loss") == Approx(shorter.number("/val_loss")).epsilon(1e-4));
}

TEST_CASE("a lost server and a stop change no byte of local steps", "[slow]") {
  Runs runs;
  const auto data = write_toy_idx(runs.folder(), 101);
  const std::string flags = kLocalConvnet +
                            "--num-epochs 100000 --warmup-epochs 0 --lr 0.001 "
                            "--disp-batches 6 ";
  Process job(runs.train_command("-n 2 -s 3 --replicas 1", data, words(flags)));
  job.await_output("Epoch[1] Batch");
  ::kill(job.members().at("server 1"), SIGKILL);
  await_growth(runs.collect({}).directory, "step", 30);
  ::kill(job.pid(), SIGTERM);
  const Run stopped = runs.collect(job.finish());
  CAPTURE(stopped.output);
  CHECK(stopped.number("/failovers") > 0);
  const Words until = words(flags + fmt::format("--max-steps {}", stopped.number("/steps") + 7));
  CHECK((train(runs, "-n 2 -s 1", data, until, stopped.directory).model_bytes() ==
         runs.train("-n 2 -s 1 --keep-checkpoints 0", data, until).model_bytes()));
}

TEST_CASE("workers that take local steps come and go at their own paces, and use each sample once",
          "[slow]") {
  constexpr int kSamples = 28'801;
  Runs runs;
  const auto data = write_toy_idx(runs.folder(), kSamples);
  const std::string flags =
      "--network mlp --batch-size 16 --num-epochs 1 --local-steps 4 --wire-dtype int8 ";
  LoggingJob job("-n 3 --min-workers 2", words(flags + "--data-train", {data}), 2);
  for (const char* rate : {"200", "200", "20"}) job.add_worker(std::string("--paced-rate ") + rate);
  job.await_steps(0, 20);
  ::kill(job.workers[0].pid(), SIGKILL);
  job.await_steps(1, 10);
  job.add_worker("--paced-rate 200");
  job.await_steps(3, 10);
  ::kill(job.scheduler.pid(), SIGTERM);
  const Run first = job.finish();
  CAPTURE(first.output);
  CHECK(read_log(job.log(1)).size() > 2 * read_log(job.log(2)).size());

  const auto rest_log = runs.folder() / "rest.samples";
  const Run rest =
      train(runs, "-n 2 -s 1", data, words(flags + "--paced-rate 1e8 --log-samples", {rest_log}),
            first.directory);
  std::vector<int> uses(kSamples);
  for (const auto& log : {job.log(0), job.log(1), job.log(2), job.log(3), rest_log}) {
    for (const LoggedStep& step : read_log(log)) {
      for (const std::uint64_t id : step.ids) ++uses.at(id);
    }
  }
  // The kill may have come between a step's line and its report.
  const std::vector<LoggedStep> lost = read_log(job.log(0));
  for (const std::uint64_t id : lost.back().ids) uses[id] -= uses[id] == 2 ? 1 : 0;
  CHECK(std::ranges::count(uses, 1) == kSamples);
}

}  // namespace
}  // namespace paceline::test
