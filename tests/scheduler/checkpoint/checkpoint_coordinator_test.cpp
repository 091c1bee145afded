#include <map>

#include "common/protocol/wire_conversion.h"
#include "scheduler/checkpoint/checkpoint_coordinator.h"
#include "scheduler/checkpoint/checkpoint_fit.h"
#include "tests/scheduler/checkpoint/sample_checkpoint.h"
#include "tests/support/catch.h"
#include "tests/support/temp_dir.h"

namespace paceline::test {
namespace {

wire::Barrier declaration_of(const Checkpoint& checkpoint) {
  wire::Barrier barrier;
  for (const KeyState& key : checkpoint.keys) {
    wire::Key& declared = *barrier.mutable_declaration()->add_keys();
    declared.set_name(key.name);
    set_layout(declared, key.layout);
  }
  return barrier;
}

// A coordinator, and members that only keep what they are handed.
struct Rig {
  Rig(int servers, int workers, std::optional<ResumePoint> resumed = std::nullopt)
      : coordinator(servers, {}, std::move(resumed),
                    {[this] {
                       return CheckpointCoordinator::History{reports, std::to_string(reports)};
                     },
                     [this](Checkpoint checkpoint) { gathered.push_back(std::move(checkpoint)); },
                     [this](const std::string& text) { warnings += text + "\n"; },
                     [this] { return free_memory; }}) {
    for (int rank = 0; rank < workers; ++rank) coordinator.worker_entered(rank, 0);
  }

  void send(wire::Role role, int rank, const wire::CheckpointPart& part,
            const std::vector<Payload>& payloads = {}) {
    Packet<wire::ToScheduler> packet{.payloads = payloads};
    *packet.header.mutable_checkpoint() = part;
    coordinator.receive(role, rank, packet);
  }

  void finish(wire::Role role, int rank, std::uint64_t number, std::uint64_t step = 0,
              const std::string& state = "") {
    wire::CheckpointPart part;
    part.set_number(number);
    part.set_last(true);
    part.set_step(step);
    part.set_program_state(state);
    send(role, rank, part);
  }

  // Both barriers of an init.
  std::vector<CheckpointOrder> init(const wire::Barrier& declaration) {
    coordinator.agreed(declaration);
    REQUIRE_FALSE(coordinator.restoring());
    coordinator.agreed({});
    std::vector<CheckpointOrder> handed;
    wire::CheckpointPart answer;
    answer.set_applied(true);
    while (coordinator.restoring()) {
      std::map<std::pair<wire::Role, int>, int> unanswered;
      for (CheckpointOrder& order : coordinator.take_orders()) {
        REQUIRE(++unanswered[{order.role, order.rank}] <= 4);
        send(order.role, order.rank, answer);
        handed.push_back(std::move(order));
      }
      REQUIRE_FALSE(unanswered.empty());
    }
    return handed;
  }

  std::uint64_t reports = 0;
  std::uint64_t free_memory = 1'000'000'000;
  std::string warnings;
  std::vector<Checkpoint> gathered;
  CheckpointCoordinator coordinator;
};

TEST_CASE("any checkpoint comes back the same through files and any servers and layout") {
  const std::uint64_t seed = GENERATE(range(1, 9));
  const Checkpoint original = random_checkpoint(seed, seed % 2 == 0 ? 5 : 90);
  const TempDir folder;
  write_checkpoint(original, folder.path(), kGoOn);
  const int servers = 1 + static_cast<int>(seed % 5);
  Rig rig(servers, 2, ResumePoint{"saved", read_checkpoint(folder.path())});
  CHECK(rig.coordinator.terms().program_state() == original.program_state);
  Checkpoint moved = original;
  if (seed % 3 == 0) moved.keys[0].layout = {shape_in_file(moved.keys[0].layout)};
  std::vector<CheckpointOrder> parts = rig.init(declaration_of(moved));

  Random random(seed);
  for (; !parts.empty(); parts.pop_back()) {
    std::swap(parts.back(), parts[random.below(parts.size())]);
    parts.back().part.set_number(1);
    rig.send(parts.back().role, parts.back().rank, parts.back().part, parts.back().payloads);
  }
  for (int rank = 0; rank < servers; ++rank) rig.finish(wire::SERVER, rank, 1);
  rig.finish(wire::WORKER, 1, 1, seed, "another's");
  CHECK(rig.gathered.empty());
  rig.finish(wire::WORKER, 0, 1, seed, original.program_state);
  REQUIRE(rig.gathered.size() == 1);
  require_equal(rig.gathered[0], original);
  CHECK(rig.coordinator.take_orders().size() == 2);
}

TEST_CASE("with fewer workers every residual still reaches one") {
  const Checkpoint saved = random_checkpoint(1, 3, 5);
  std::map<int, int> handed;
  for (const CheckpointOrder& order :
       Rig(1, 2, ResumePoint{"saved", saved}).init(declaration_of(saved))) {
    if (order.part.states().residual() && order.part.states().key() == 0) ++handed[order.rank];
  }
  CHECK(handed == std::map<int, int>{{0, 3}, {1, 2}});
}

TEST_CASE("a checkpoint of another model is refused with the difference") {
  Checkpoint saved = random_checkpoint(1, 3);
  saved.model_json = R"({"network": "mlp", "class_names": ["cat", "dog"]})";
  saved.settings = {{"rate", "0.1"}, {"decay", "0"}};
  Rig rig(1, 1, ResumePoint{"saved", saved});
  Checkpoint other = saved;
  const auto describe = [&](const std::string& model) {
    wire::Barrier barrier;
    barrier.mutable_description()->set_model_json(model);
    wire::Setting& setting = *barrier.mutable_description()->add_settings();
    setting.set_name("rate");
    setting.set_value("0.2");
    rig.coordinator.agreed(barrier);
  };
  describe(R"({"class_names": ["cat", "dog"], "network": "mlp", "new": 1})");
  CHECK(rig.warnings ==
        "since the checkpoint, rate was \"0.1\", and is now \"0.2\"\n"
        "since the checkpoint, decay was \"0\", and is no longer set\n");
  CHECK_FALSE(rig.coordinator.refused());
  SECTION("classes") {
    CHECK_THROWS_WITH(describe(R"({"network": "mlp", "class_names": ["cat", "fox"]})"),
                      Says(R"(class_names[1] is "dog" there and "fox" here)"));
  }
  SECTION("a shape") {
    other.keys[0].layout = {{27}};
    CHECK_THROWS_WITH(rig.init(declaration_of(other)),
                      Says("key 'key/0' has shape (3, 3, 3) there and (27) here"));
  }
  SECTION("a key more") {
    other.keys.push_back({.name = "more"});
    CHECK_THROWS_WITH(rig.init(declaration_of(other)), Says("it has no key 'more'"));
  }
  SECTION("a key less") {
    other.keys.pop_back();
    rig.init(declaration_of(other));
    CHECK_THROWS_WITH(rig.coordinator.worker_left(0),
                      Says("it has key 'key/3', and this job has not"));
  }
  CHECK(rig.coordinator.refused());
}

TEST_CASE("a setting that is changed or dropped or added is named") {
  CHECK(changed_settings(
            {{"rate", "1"}, {"wire", "2bit"}, {"same", "x"}},
            {{"same", "x"}, {"rate", "2"}, {"staleness", "4"}, {"training hash", "0a"}}) ==
        std::vector<std::string>{R"(rate was "1", and is now "2")",
                                 R"(wire was "2bit", and is no longer set)",
                                 R"(staleness was not set, and is now "4")"});
}

TEST_CASE("checkpoints between the loss of a worker and the regroup are not kept") {
  Rig rig(1, 3);
  const auto take = [&](std::uint64_t number, std::initializer_list<int> workers) {
    for (const int rank : workers) rig.finish(wire::WORKER, rank, number, 10 * number);
    rig.finish(wire::SERVER, 0, number);
    const std::vector<CheckpointOrder> answers = rig.coordinator.take_orders();
    CHECK((!answers.empty() && answers.back().part.gathered() &&
           answers.back().part.number() == number));
  };
  rig.finish(wire::WORKER, 2, 1, 10);
  rig.coordinator.worker_lost(2);
  take(1, {0, 1});
  take(2, {0, 1});
  rig.coordinator.regrouped(3);
  rig.coordinator.worker_entered(2, 3);
  take(3, {0, 1});
  take(4, {0, 1, 2});
  REQUIRE(rig.gathered.size() == 2);
  CHECK(rig.gathered[0].step == 10);
  CHECK(rig.gathered[1].step == 40);
  CHECK_THROWS_AS(rig.finish(wire::SERVER, 0, 4), StrayMessage);
  rig.finish(wire::WORKER, 0, 5, 50);
  CHECK_THROWS_WITH(rig.finish(wire::WORKER, 1, 5, 51), Says("workers disagree"));
}

TEST_CASE("a checkpoint's history tells of its steps whichever worker is late") {
  // In sync mode a report lags, and in async mode a fast worker is ahead.
  const std::uint64_t reports = GENERATE(9, 10);
  Rig rig(1, 2);
  rig.reports = reports;
  rig.finish(wire::WORKER, 0, 1, 10);
  ++rig.reports;
  rig.finish(wire::WORKER, 1, 1, 10);
  ++rig.reports;
  rig.finish(wire::SERVER, 0, 1);
  CHECK(rig.gathered.at(0).history == "10");
}

TEST_CASE("a scheduler that may lack room for three checkpoints says so once and at init") {
  Rig rig(1, 1);
  const auto declare = [&](const std::string& name, std::uint64_t elements, UpdateRule rule) {
    wire::Barrier barrier = declaration_of({.keys = {{.name = name, .layout = {{elements}}}}});
    if (rule != UpdateRule::kAdam)
      *barrier.mutable_declaration()->mutable_keys(0)->mutable_optimizer() = to_wire({rule});
    rig.coordinator.agreed(barrier);
  };
  declare("statistics", 50'000'000, UpdateRule::kRunningAverage);
  declare("small", 10'000'000, UpdateRule::kAdam);
  CHECK(rig.warnings.empty());
  declare("too much", 2'000'000, UpdateRule::kAdam);
  CHECK_THAT(rig.warnings, Says("up to 344.0 MB") && Says("only 1.0 GB"));
  rig.warnings.clear();
  declare("more", 1, UpdateRule::kAdam);
  CHECK(rig.warnings.empty());
}

}  // namespace
}  // namespace paceline::test
