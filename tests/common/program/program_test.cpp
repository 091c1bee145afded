#include <fstream>

#include "common/base/error_types.h"
#include "common/base/units.h"
#include "common/program/command_line.h"
#include "tests/support/catch.h"
#include "tests/support/temp_dir.h"

namespace paceline {
namespace {

struct Parsed {
  int size = 0;
  double rate = 0;
  bool mirror = false;
  std::string out;
  std::vector<std::string> command;

  explicit Parsed(const std::vector<std::string>& words, bool takes_command = false) {
    CommandLine line("program", "");
    line.number("-n,--batch-size", size, {1, 100}, "size");
    line.number("--lr", rate, {0, 1}, "rate");
    line.on_off("--mirror", mirror, "mirror");
    line.text("--out", out, "out");
    line.refuse("--epochs", "Use --steps.");
    if (takes_command) line.command(command);
    line.parse(words);
  }
};

TEST_CASE("flags take their last value in any spelling") {
  const Parsed parsed({"-n", "3", "--lr=1e-2", "--mirror", "--batch-size", "08", "--out", "a b"});
  CHECK(parsed.size == 8);
  CHECK(parsed.rate == 0.01);
  CHECK(parsed.mirror);
  CHECK(parsed.out == "a b");
  CHECK(Parsed({"-n7"}).size == 7);
  CHECK(Parsed({"--out=", "--mirror"}).mirror);
  CHECK(Parsed({"--out", "-epochs"}).out == "-epochs");
  CHECK_FALSE(Parsed({"--mirror", "1", "--mirror", "0"}).mirror);
}

TEST_CASE("a wrong flag is a usage error that names the cause") {
  const auto [words, text] = GENERATE(table<std::vector<std::string>, std::string>(
      {{{"--batch_size", "3"}, "unknown flag --batch_size. Did you mean --batch-size?"},
       {{"--epochs=3"}, "Paceline has no --epochs. Use --steps."},
       {{"-epochs", "3"}, "Paceline has no -epochs. Use --steps."},
       {{"-lr", "1"}, "unknown flag -lr. Did you mean --lr?"},
       {{"-hostfile", "a"}, "unknown flag -hostfile."},
       {{"--lr=", "1"}, "--lr takes a number from 0 to 1, not ''"},
       {{"-n", "2.5"}, "--batch-size takes a whole number from 1 to 100, not '2.5'"},
       {{"-n", "-1"}, "not '-1'"},
       {{"--lr", "nan"}, "--lr takes a number from 0 to 1, not 'nan'"},
       {{"--lr", "0,1"}, "not '0,1'"},
       {{"--lr"}, "--lr needs a value"},
       {{"--out", "--mirror"}, "--out needs a value"},
       {{"--mirror", "2"}, "from 0 to 1"},
       {{"stray"}, "unexpected argument 'stray'"}}));
  CHECK_THROWS_AS(Parsed(words), UsageError);
  CHECK_THROWS_WITH(Parsed(words), Says(text));
}

TEST_CASE("flags end where the command begins") {
  const std::vector<std::string> command{"prog", "-n", "5", "--help", "", "a 'b' $(c)", "--"};
  std::vector<std::string> words{"-n", "2", "--out=x"};
  words.insert(words.end(), command.begin(), command.end());
  const Parsed parsed(words, true);
  CHECK(parsed.size == 2);
  CHECK(parsed.command == command);
  CHECK(Parsed({"--", "-odd"}, true).command == std::vector<std::string>{"-odd"});
}

TEST_CASE("a scheduler's address is read with or without a port") {
  MemberConfig config;
  config.set_scheduler("node-1");
  CHECK(config.scheduler_port == 9091);
  config.set_scheduler("[::1]:7000");
  CHECK(config.scheduler_host == "::1");
  CHECK(config.scheduler_port == 7000);
  CHECK_THROWS_WITH(config.set_scheduler("a:99999"), Says("from 1 to 65535"));
  CHECK_THROWS_WITH(config.set_scheduler(":80"), Says("names no host"));
}

TEST_CASE("quantities read as people write them") {
  CHECK(format_bytes(999) == "999 B");
  CHECK(format_bytes(999'999) == "1.0 MB");
  CHECK(format_bytes(~0ULL) == "18.4 EB");
  CHECK(format_count(3, "class") == "3 classes");
  CHECK(format_duration(Seconds(187)) == "3m 07s");
  CHECK(format_duration(Seconds(7500)) == "2h 05m");
}

}  // namespace
}  // namespace paceline
