#include <csignal>
#include <fstream>

#include "common/net/endpoint.h"
#include "tests/jobs/runs.h"
#include "tests/support/catch.h"
#include "tests/support/toy_data.h"

namespace paceline::test {
namespace {

// A job in mid-training that would go on for a long time.
struct Running {
  Runs runs;
  Process process;
  std::map<std::string, pid_t> members;

  explicit Running(const std::string& options)
      : process(runs.train_command(options, write_toy_idx(runs.folder(), 6400),
                                   words("--network mlp --batch-size 4 --num-epochs 1000"))) {
    process.await_output("Speed:");
    members = process.members();
  }

  Run finish() {
    Run run = runs.collect(process.finish());
    for (const auto& [name, pid] : members) {
      CAPTURE(name);
      CHECK(ends_soon(pid));
    }
    return run;
  }
};

void check_one_message(const Run& run, const std::string& text) {
  CAPTURE(run.output);
  CHECK(run.count("error: ") == 1);
  CHECK(run.count(text) == 1);
  CHECK(run.text("/status") == "failed");
  CHECK_THAT(run.text("/error"), Says(text));
}

TEST_CASE("bad input gives one message and a status that is not zero", "[slow]") {
  const auto [flags, status, text] = GENERATE(table<std::string, int, std::string>(
      {{"--batchsize 3", 2, "Did you mean --batch-size?"},
       {"--kv-store local", 2, "would train alone"},
       {"--network resnet --num-layers 7", 2, "layers"},
       {"--data-val /no/such.rec", 1, "/no/such.rec"},
       {"--init-from /no/such.safetensors", 1, "/no/such.safetensors"},
       {"--num-classes 3", 1, "label 3"},
       {"--network vgg16 --image-shape 3,2000,2000 --batch-size 9999", 1, "does not fit in memory"},
       {"--network mlp --lr 1e20", 1, "NaN or an infinity"}}));
  CAPTURE(flags);
  Runs runs;
  const auto data = write_toy_idx(runs.folder(), 400);
  const Run run = runs.collect(Process(runs.train_command("-n 3", data, words(flags))).finish());
  CHECK(run.status == status);
  CHECK_THAT(run.output, Says(text));
  CHECK(run.count("error: ") == 1);
  CHECK_THAT(run.text("/error"), Says(text));
  CHECK_FALSE(std::filesystem::exists(run.directory / "model.safetensors"));
}

TEST_CASE("a worker that runs alone also leaves a summary of its failure") {
  Runs runs;
  const Run run = runs.collect(Process(runs.train_command("", "/no/such\xff.rec", {})).finish());
  CHECK(run.status == 1);
  check_one_message(run, "/no/such");
}

TEST_CASE("data with no usable image ends the job and is named") {
  Runs runs;
  const auto data = runs.folder() / "damaged.rec";
  write_recordio(data, {{0, Bytes(50, 7)}});
  const Run run = runs.collect(
      Process(runs.train_command("-n 2", data,
                                 words("--network mlp --image-shape 1,8,8 --num-classes 2")))
          .finish());
  CHECK(run.status == 1);
  check_one_message(run, "record 0 of " + data.string());
}

TEST_CASE("workers that differ in model or data or store never train and are told how") {
  Runs runs;
  const std::string data = write_toy_idx(runs.folder(), 400);
  const std::string other = write_toy_idx(runs.folder(), 404);
  const auto [change, ours, theirs] = GENERATE(table<std::string, std::string, std::string>(
      {{"--network convnet", "network: mlp", "network: convnet"},
       {"--data-train", "400 images", "404 images"},
       {"--kv-store dist_sync", "is dist_device_sync", "is dist_sync"}}));
  const Run run = runs.launch(
      "-n 2",
      {"sh", "-c",
       R"([ $PACELINE_RANK = 1 ] || set --; exec paceline-worker --network mlp --data-train "$0" $1)",
       data, change == "--data-train" ? change + " " + other : change});
  CHECK(run.status == 1);
  CHECK_THAT(run.text("/error"), Says(ours) && Says(theirs));
  CHECK(run.number("/steps") == 0);
}

TEST_CASE("a wrong launch command is refused before anything starts") {
  const auto [line, status, text] = GENERATE(table<std::string, int, std::string>(
      {{"launch paceline-worker", 2, "number of workers"},
       {"launch -n 0 paceline-worker", 2, "from 1 to"},
       {"launch -n 2", 2, "give the command"},
       {"launch -n 4000 paceline-worker", 2, "at most 512"},
       {"launch -n 2 no-such-program", 1, "cannot find the program 'no-such-program'"},
       {"lunch", 2, "unknown command"}}));
  Words command = words(line);
  command.insert(command.begin(), program("paceline"));
  const Finished finished = Process(command).finish();
  CHECK(finished.status == status);
  CHECK_THAT(finished.output, Says(text));
  CHECK(finished.count("\n") == 1);
}

TEST_CASE("when any member is killed the whole job ends and names it") {
  const std::string victim = GENERATE("worker 1", "server 0", "scheduler 0");
  Running job("-n 2 -s 2");
  REQUIRE(job.members.size() == 5);
  ::kill(job.members.at(victim), SIGKILL);
  const Run run = job.finish();
  CHECK(run.status == 128 + SIGKILL);
  check_one_message(
      run, (victim == "scheduler 0" ? "the scheduler" : victim + " (" + host_name() + ")") +
               " was killed by SIGKILL");
}

TEST_CASE("when any member freezes the whole job ends and names it", "[slow]") {
  const std::string victim = GENERATE("worker 0", "server 1", "scheduler 0");
  Running job("-n 2 -s 2 --timeout 2 --start-timeout 60");
  ::kill(job.members.at(victim), SIGSTOP);
  const Run run = job.finish();
  CHECK(run.status == 1);
  check_one_message(run, "has been silent for 2 s");
  CHECK_THAT(run.text("/error"), Says(victim == "scheduler 0" ? "the scheduler at" : victim));
}

TEST_CASE("Ctrl-C and SIGTERM end every process and leave a summary") {
  const int signal = GENERATE(SIGINT, SIGTERM);
  Running job(GENERATE("-n 2 -s 2", ""));
  ::kill(job.process.pid(), signal);
  const Run run = job.finish();
  CHECK(run.status == 128 + signal);
  check_one_message(run, signal == SIGINT ? "interrupted by SIGINT" : "interrupted by SIGTERM");
  CHECK(run.number("/steps") > 0);
}

TEST_CASE("a wrapper around the worker still gives one message") {
  Runs runs;
  const Run run = runs.launch("-n 3", words("env A=1 paceline-worker --data-train /no/such.rec"));
  CHECK(run.status == 1);
  check_one_message(run, "/no/such.rec");
}

TEST_CASE("a job outlasts Ctrl-Z and a reader that stalls for longer than the timeout", "[slow]") {
  Runs runs;
  const auto data = write_toy_idx(runs.folder(), 6400);
  const auto command = [&] {
    return runs.train_command(
        "-n 2 --timeout 2 --start-timeout 60", data,
        words("--network mlp --batch-size 4 --num-epochs 1000 --disp-batches 1"));
  };
  Process control(command());
  control.await_output("Speed:");
  const pid_t frozen = control.members().at("worker 0");
  Process job(command());
  job.await_output("Speed:");

  // It stays suspended until another job has given up a member for the same silence.
  suspend(job.pid());
  ::kill(frozen, SIGSTOP);
  REQUIRE(control.finish().status == 1);
  ::kill(job.pid(), SIGCONT);

  // Nothing reads its output, which fills the pipe, and it goes on for longer than the timeout.
  await_growth(runs.collect({}).directory, "step", 1500);
  await_growth(runs.collect({}).directory, "seconds", 3);
  const auto members = job.members();
  REQUIRE(members.size() == 5);
  ::kill(job.pid(), SIGTERM);
  for (const auto& [name, pid] : members) CHECK(ends_soon(pid));
  CHECK(runs.collect(job.finish()).text("/error") == "interrupted by SIGTERM");
}

TEST_CASE("under nohup a job outlives its terminal") {
  Runs runs;
  Words command = runs.train_command(GENERATE("", "-n 1"), write_toy_idx(runs.folder(), 6400),
                                     words("--network mlp --batch-size 4 --max-steps 1500"));
  command.insert(command.begin(), find_program("nohup"));
  Process job(command);
  job.await_output("each worker");
  ::kill(job.pid(), SIGHUP);
  CHECK(job.finish().status == 0);
}

TEST_CASE("members end by themselves when the launcher is killed") {
  Running job("-n 2 -s 2");
  ::kill(job.process.pid(), SIGKILL);
  CHECK(job.finish().text("/status") == "failed");
}

TEST_CASE("a worker's own children end with the job even if they ignore SIGTERM", "[slow]") {
  Runs runs;
  Process job(runs.launch_command(
      "-n 1", {"sh", "-c", "trap '' TERM; sleep 100 & echo $! > \"$0\"; echo ready; wait",
               runs.folder() / "pid"}));
  job.await_output("[worker 0] ready");
  pid_t grandchild = 0;
  REQUIRE((std::ifstream(runs.folder() / "pid") >> grandchild));
  ::kill(job.pid(), SIGINT);
  CHECK(job.finish().status == 128 + SIGINT);
  CHECK(ends_soon(grandchild));
}

TEST_CASE("a worker that never joins is named") {
  Runs runs;
  const std::string text = "worker 0 (" + host_name() + ") did not join within ";
  const auto [run, seconds] = with_enough_time(
      1,
      [&](double limit) {
        return runs.launch(fmt::format("-n 1 --start-timeout {:g}", limit), words("sleep 100"));
      },
      prints(text));
  CHECK(run.status == 1);
  check_one_message(run, fmt::format("{}{:g} s", text, seconds));
}

TEST_CASE("arguments reach the command unchanged and its output comes back labelled") {
  Runs runs;
  const std::string odd = "a 'b'  \"c\" $(d) {e} -n";
  const Run run = runs.launch("-n 2", {"sh", "-c", R"(printf '%s|%s' "$PACELINE_RANK" "$0")", odd});
  CHECK(run.status == 0);
  CHECK(run.count("[worker 1] 1|" + odd + "\n") == 1);
  CHECK(run.count("without joining") == 1);
  CHECK(std::filesystem::file_size(run.directory / "logs/worker-0.log") == odd.size() + 3);
}

TEST_CASE("daemons started by hand exit when the scheduler is lost or never answers") {
  const TempDir folder;
  const ReservedPort port;
  const Words server{program("paceline-server"), "--scheduler", "127.0.0.1:" + port.number()};
  Words impatient = server;
  impatient.emplace_back("--start-timeout=0.3");
  CHECK_THAT(Process(impatient).finish().output, Says("did not answer within 0.3 s"));

  Process scheduler(
      {program("paceline-scheduler"), "-n", "1", "--port", port.number(), "--out", folder.path()});
  Process shard(server);
  Process worker({program("store-probe"), "dist_sync", "long"},
                 {{"DMLC_PS_ROOT_URI", "127.0.0.1"}, {"DMLC_PS_ROOT_PORT", port.number()}});
  worker.await_output("counting");
  CHECK_THAT(Process(server).finish().output, Says("already has its 1 server"));
  ::kill(scheduler.pid(), SIGKILL);
  for (Process* member : {&shard, &worker}) {
    const Finished finished = member->finish();
    CHECK(finished.status != 0);
    CHECK_THAT(finished.output, Says("lost the scheduler"));
  }
}

}  // namespace
}  // namespace paceline::test
