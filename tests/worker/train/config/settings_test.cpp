#include "worker/train/config/settings.h"

#include <set>

#include "common/base/error_types.h"
#include "tests/support/catch.h"
#include "tests/support/words.h"
#include "worker/train/config/flag_effects.h"
#include "worker/train/config/recipe.h"
#include "worker/train/model/buckets.h"
#include "worker/train/model/memory_check.h"

namespace paceline {
namespace {

const RunContext kImageNet{.workers = 2, .cores = 8, .samples = 1'281'167, .classes = 1000};
const RunContext kMnist{.samples = 60'000, .classes = 10, .native_shape = {{1, 28, 28}}};

Flags flags_of(const std::string& line) {
  return *parse_flags(test::words("--data-train x " + line));
}

Settings choose(const std::string& line, const RunContext& context = kImageNet) {
  return choose_settings(flags_of(line), context);
}

double rate_at(const std::string& line, double epoch) {
  return choose("--lr 1 --num-epochs 90 " + line).schedule.rate(epoch, epoch + 0.01);
}

TEST_CASE("local steps take their rate from one worker's batch, and are leased if elastic") {
  RunContext job = kMnist;
  job.workers = 4;
  const Settings fixed = choose("--local-steps 30 --wire-dtype int4", job);
  CHECK(fixed.local_steps.value().wire_type == Coding::kInt4);
  CHECK(fixed.plan.batch == 256);
  CHECK_FALSE(fixed.leases_steps);
  CHECK(fixed.schedule.base < choose("", job).schedule.base);
  job.elastic = true;
  const Settings elastic = choose("--local-steps 30", job);
  CHECK(elastic.leases_steps);
  CHECK(elastic.plan.batch == 64);
  CHECK(elastic.schedule.base == fixed.schedule.base);
  CHECK_FALSE(choose("", job).leases_steps);

  CHECK_THROWS_WITH(flags_of("--wire-dtype int4"), Says("--local-steps"));
  CHECK_THROWS_WITH(flags_of("--local-steps 5 --gc-type 2bit"), Says("sends none"));
  CHECK_THROWS_WITH(flags_of("--local-steps 5 --kv-store dist_async"), Says("--min-workers"));
}

TEST_CASE("defaults follow the data and the network") {
  const Settings large = choose("");
  CHECK(large.network.name == "resnet50");
  CHECK(large.plan.batch == 256);
  CHECK(large.plan.steps() == 90 * 5005);
  CHECK(large.schedule.base == Approx(0.1));
  CHECK(large.preprocessing.training.random_resized_crop);
  CHECK(large.preprocessing.validation.resize == 256);
  CHECK(large.preprocessing.mean[0] == Approx(0.485 * 255));
  CHECK(large.compute_threads == 8);
  CHECK(large.warnings.empty());
  CHECK(choose("--network vgg16").schedule.base == Approx(0.01));

  const Settings small = choose("", kMnist);
  CHECK(small.network.name == "convnet");
  CHECK(small.network.classes == 10);
  CHECK_FALSE(small.preprocessing.training.mirror);
  CHECK(small.preprocessing.training.resize == 0);

  const Augmentation cifar = choose("--image-shape 3,32,32").preprocessing.training;
  CHECK((cifar.pad == 4 && cifar.random_crop && cifar.mirror && !cifar.random_resized_crop));
  const Augmentation none = choose("--augment none").preprocessing.training;
  CHECK((none.resize == 256 && !none.mirror && !none.random_crop && !none.random_resized_crop));
}

TEST_CASE("schedules give the rates of their formulas") {
  CHECK(rate_at("--lr-step-epochs 30,60", 29.99) == 1);
  CHECK(rate_at("--lr-step-epochs 30,60", 30) == Approx(0.1));
  CHECK(rate_at("--lr-step-epochs 30,60 --lr-factor 0.5", 60) == 0.25);
  CHECK(rate_at("--lr-schedule step", 80) == Approx(0.001));
  CHECK(rate_at("--lr-step-epochs 30 --lr-factor 1", 50) == 1);
  CHECK(rate_at("--lr-step-epochs pow2", 45) == 0.25);
  CHECK(rate_at("--lr-step-epochs pow-3", 45) == 0.125);
  CHECK(rate_at("", 30) == Approx(0.75));
  CHECK(rate_at("--lr-schedule constant --warmup-epochs 4", 0.99) == Approx(0.25));
  CHECK(rate_at("--lr-schedule constant --warmup-epochs 4 --warmup-strategy sqrt", 0.99) ==
        Approx(0.5));
  CHECK(rate_at("--max-steps 10", 30) == rate_at("", 30));
}

TEST_CASE("a large batch gets a scaled rate and a warm-up of at most a tenth of the run") {
  CHECK(choose("--batch-size 1024").schedule.base == Approx(0.8));
  CHECK(choose("--batch-size 1024").schedule.warmup_epochs == 5);
  CHECK(choose("--batch-size 1024 --num-epochs 10").schedule.warmup_epochs == 1);
  CHECK(choose("--batch-size 1024 --max-steps 626").schedule.warmup_epochs == Approx(0.1));
  CHECK(choose("--batch-size 1024 --num-epochs 10 --max-steps 3").schedule.warmup_epochs == 1);
  CHECK(choose("--batch-size 1024 --num-epochs 10 --warmup-epochs 5").schedule.warmup_epochs == 5);
}

TEST_CASE("a rate that looks unscaled is used but draws a warning") {
  const Settings unscaled = choose("--batch-size 1024 --lr 0.1");
  CHECK(unscaled.schedule.base == 0.1);
  REQUIRE(unscaled.warnings.size() == 1);
  CHECK_THAT(unscaled.warnings[0], Says("global batch of 2048") && Says("about 0.8"));
  CHECK(choose("--batch-size 8 --lr 0.1").warnings.size() == 1);
  CHECK(choose("--batch-size 1024 --lr 0.8").warnings.empty());
  CHECK(choose("--batch-size 1024 --lr 0.001 --optimizer adam").warnings.empty());
}

TEST_CASE("async defaults divide the sync job's rate among the workers") {
  RunContext job = kMnist;
  job.workers = GENERATE(1, 2, 4, 10, 64);
  const Settings sync = choose("", job);
  job.async = true;
  const Settings async = choose("", job);
  CHECK(async.schedule.base * job.workers == Approx(std::min(sync.schedule.base, 0.03)));
  CHECK(async.schedule.warmup_epochs == sync.schedule.warmup_epochs);
  CHECK(async.optimizer.momentum == sync.optimizer.momentum);
  CHECK((async.optimizer.compensates_staleness && !sync.optimizer.compensates_staleness));
  CHECK(async.warnings.empty());
  CHECK(choose("--lr 0.3", job).warnings.size() == 1);
}

TEST_CASE("2bit trades momentum for rate unless told otherwise") {
  const Settings usual = choose("--gc-type 2bit");
  CHECK((usual.optimizer.momentum == 0 && usual.warnings.empty()));
  CHECK(usual.schedule.base == Approx(0.5));
  const Settings told = choose("--gc-type 2bit --mom 0.9");
  CHECK(told.schedule.base == Approx(0.1));
  CHECK_THAT(told.warnings.at(0), Says("delays large gradients"));
}

TEST_CASE("a resumed run keeps its global batch and rates with any number of workers") {
  const Settings first = choose("--batch-size 512 --max-steps 2000");
  RunContext job = kImageNet;
  job.workers = GENERATE(1, 2, 5);
  job.global_batch = first.plan.batch;
  job.warmup_epochs = first.schedule.warmup_epochs;
  const Settings resumed = choose("--batch-size 512", job);
  CHECK((resumed.plan.batch == 1024 && resumed.batch == 512));
  CHECK(resumed.schedule.describe() == first.schedule.describe());
  CHECK(resumed.warnings.empty() == (job.workers == 2));
}

TEST_CASE("a resumed run with another type draws a warning") {
  RunContext job = kImageNet;
  job.dtype = DType::kBFloat16;
  CHECK(choose("--gpus 0 --dtype bfloat16", job).warnings.empty());
  CHECK_THAT(choose("--gpus 0", job).warnings.at(0),
             Says("--dtype was bfloat16 before the checkpoint, and is now float32"));
}

TEST_CASE("a flag that would do nothing or something else is refused with the way on") {
  const auto [line, text] = GENERATE(table<std::string, std::string>(
      {{"--lr-factor 2", "pass --lr-factor 0.5"},
       {"--lr-step-epochs 30 --lr-factor 10", "pass --lr-factor 0.1"},
       {"--lr-step-epochs pow2 --lr-factor 0.5", "no effect on the polynomial"},
       {"--warmup-strategy sqrt", "needs --warmup-epochs"},
       {"--rgb-mean 0.5 --rgb-std 51", "Pass --rgb-mean 127.5"},
       {"--rgb-std 0.2", "Pass --rgb-std 51"},
       {"--resize 20", "enlarged again"},
       {"--fill-value 127", "needs --pad-size"},
       {"--random-crop 1", "no room to move"},
       {"--saturation 0.4", "grey images"},
       {"--init-from w --initializer xavier", "replaces the weights that --initializer"},
       {"--init-from w --new-classifier --zero-init-residual", "--zero-init-residual would set"},
       {"--model-prefix p --save-period 11", "would save nothing in a run of 10 epochs"},
       {"--model-prefix p --load-epoch 10", "nothing would be trained"},
       {"--fp16", "--dtype float16"},
       {"-np 2", "paceline launch -n"},
       {"--num_gpus=2", "--gpus"},
       {"--display_every 5", "--disp-batches"}}));
  CAPTURE(line);
  CHECK_THROWS_AS(choose(line, kMnist), UsageError);
  CHECK_THROWS_WITH(choose(line, kMnist), Says(text));
}

TEST_CASE("the same flags are accepted where they have their effect") {
  for (const char* line :
       {"--warmup-strategy sqrt --batch-size 512", "--rgb-mean 0 --rgb-std 1",
        "--random-crop 1 --pad-size 2 --fill-value 127", "--random-crop 1 --resize 32",
        "--init-from w --new-classifier --initializer xavier",
        "--model-prefix p --load-epoch 10 --num-epochs 0",
        "--model-prefix p --save-period 5 --test-io --num-epochs 1"}) {
    CAPTURE(line);
    CHECK(choose(line, kMnist).warnings.empty());
  }
  CHECK(rate_at("--lr-factor 1", 89) == 1);
  const Flags no_steps = *parse_flags({"--data-train", "x", "--lr-step-epochs", ""});
  CHECK(choose_settings(no_steps, kMnist).schedule.kind == Schedule::Kind::kConstant);
  CHECK_THROWS_WITH(parse_flags({"--benchmark", "--init-from", ""}), Says("an empty one"));
}

TEST_CASE("flags for a part that the run lacks are named") {
  CHECK(describe_unused_flags(flags_of("--lr 1 --pad-size 2 --compute-threads 1")).empty());
  CHECK(describe_unused_flags(flags_of("--num-epochs 0 --lr=1 --pad-size 2 --transport tcp")) ==
        "--lr, --pad-size (with --num-epochs 0); --transport (outside a job)");
  CHECK(describe_unused_flags(*parse_flags(test::words("--benchmark --cache-gb 1"))) ==
        "--cache-gb (with --benchmark)");
}

TEST_CASE("an accuracy that nothing was learned for is refused") {
  const auto validate = [](const std::string& line) {
    choose_settings(*parse_flags(test::words("--data-val x --num-epochs 0 " + line)), kMnist);
  };
  CHECK_NOTHROW(validate("--init-from w"));
  CHECK_THROWS_WITH(validate(""), Says("random weights"));
  CHECK_THROWS_WITH(validate("--init-from w --new-classifier"), Says("random last layer"));
  const RunContext one{.samples = 9, .classes = 1};
  CHECK_THROWS_WITH(choose("", one), Says("only one class"));
  CHECK_NOTHROW(choose("--num-classes 1", one));
}

TEST_CASE("the first weights give defaults that flags override") {
  RunContext job = kImageNet;
  job.inheritance = {.origin = Inheritance::Origin::kDescribed,
                     .network = "resnet",
                     .num_layers = 18,
                     .input = {{3, 100, 100}},
                     .classes = 1001,
                     .resize = 150,
                     .mean = {1, 2, 3},
                     .deviation = {4, 5, 6}};
  const Settings same = choose("", job);
  CHECK((same.network.name == "resnet" && same.network.num_layers == 18));
  CHECK((same.network.input == ImageShape{3, 100, 100} && same.network.classes == 1001));
  CHECK(same.preprocessing.validation.resize == 150);
  CHECK(same.preprocessing.deviation == std::vector<float>{4, 5, 6});
  const Preprocessing other = choose("--image-shape 3,200,200 --rgb-std 9", job).preprocessing;
  CHECK(other.validation.resize == 300);
  CHECK(other.mean == std::vector<float>{1, 2, 3});
  CHECK(other.deviation == std::vector<float>{9, 9, 9});
}

TEST_CASE("MXNet's weights get its pixels and params of unknown origin must be told") {
  RunContext job = kImageNet;
  job.inheritance.origin = Inheritance::Origin::kMxnet;
  const Preprocessing cifar = choose("--network resnet --image-shape 3,28,28", job).preprocessing;
  CHECK((cifar.deviation == std::vector<float>{1, 1, 1} && cifar.validation.resize == 0));
  CHECK(cifar.mean[0] == Approx(123.68));
  CHECK(choose("--network resnet", job).preprocessing.validation.resize == 256);
  job.inheritance.origin = Inheritance::Origin::kUnmarkedParams;
  CHECK_THROWS_WITH(choose("--network resnet", job), Says("--rgb-std 1,1,1"));
  CHECK(choose("--network resnet --rgb-std 1", job).preprocessing.deviation[0] == 1);
  CHECK(choose("--network mlp --image-shape 1,28,28", job).preprocessing.deviation[0] == 255);
  CHECK(choose("--network resnet18", job).preprocessing.deviation[0] == Approx(58.395));
}

TEST_CASE("a resume that forgets a flag is found and one that changes it is not") {
  const auto forgotten = [](const std::string& before, const std::string& now) {
    return forgotten_flags(recipe_of(flags_of(before), choose(before)),
                           recipe_of(flags_of(now), choose(now)));
  };
  for (const std::string flag :
       {"--optimizer adam", "--mom 0.5", "--wd 0", "--no-wd-norm", "--label-smoothing 0.1",
        "--lr 0.3", "--lr-schedule poly", "--lr-step-epochs 3", "--num-epochs 7", "--batch-size 9",
        "--augment none", "--brightness 0.1", "--data-val v", "--wire-dtype float16",
        "--gc-type 2bit", "--loss-scale 4", "--model-prefix p"}) {
    CHECK_THAT(forgotten(flag, ""), Says("It had " + flag + ","));
    CHECK(forgotten("", flag).empty());
  }
  CHECK(forgotten("--lr 0.3 --num-epochs 7", "--lr=0.2 --num-epochs 9").empty());
  CHECK(forgotten("--optimizer sgd --max-steps 5 --disp-batches 1", "").empty());
}

TEST_CASE("flags that cannot hold are usage errors with the cause") {
  const auto [line, text] = GENERATE(table<std::string, std::string>(
      {{"--network resnet51", "not 'resnet51'"},
       {"--kv-store horovod", "unknown store type"},
       {"--gpus 0,x", "--gpus"},
       {"--paced-rate 9 --gpus 0", "drop it or --gpus"},
       {"--paced-rate 9 --cpu-devices 2", "drop it or --cpu-devices"},
       {"--gc-threshold 1", "needs --gc-type 2bit"},
       {"--max-staleness 3", "needs --kv-store dist_async"},
       {"--balance 1 --kv-store dist_async", "is for sync mode"},
       {"--paced-changes 3:9", "needs --paced-rate"},
       {"--paced-rate 9 --paced-changes 3:9,4", "not '4'"},
       {"--paced-rate 9 --paced-changes 3:0", "not '3:0'"},
       {"--load-epoch 3", "needs --model-prefix"},
       {"--new-classifier", "needs --init-from"},
       {"--scheduler 127.0.0.1:9 --trace", "Give --trace to paceline launch"},
       {"--gpus 0 --cpu-devices 1", "not both"},
       {"--gpus 0,1,2 --batch-size 2", "without a sample"},
       {"--dtype float16", "computes in float32"},
       {"--max-random-h 9", "Paceline has no --max-random-h"},
       {"-a resnet50", "The nearest is --network"},
       {"--benchmark 1", "makes its own data"},
       {"--image-shape 224,224", "channels,height,width"},
       {"--rgb-mean 1,2", "has 2 values"},
       {"--batch-size 2 --cpu-devices 3", "without a sample"},
       {"--num-examples 5", "holds 1281167"},
       {"--top-k 1001", "1000 classes"},
       {"--optimizer adam --mom 0.5", "belongs to sgd"},
       {"--lr-step-epochs 3,x", "not 'x'"},
       {"--lr-schedule cosine --lr-step-epochs 3", "ask for step"},
       {"--random-resized-crop 1 --pad-size 4", "does not go"}}));
  CHECK_THROWS_AS(choose(line), UsageError);
  CHECK_THROWS_WITH(choose(line), Says(text));
}

TEST_CASE("MXNet's flags are accepted where they ask for what happens anyway") {
  CHECK_NOTHROW(choose("--dtype float32 --gc-type none --loss ce --test-io 0"));
  CHECK_NOTHROW(parse_flags({"--benchmark", "1", "--gpus", ""}));
}

TEST_CASE("buckets hold every parameter once and never split a layer") {
  for (const std::string& name : network_names()) {
    const Graph graph = build_network({name, name == "resnet" ? 50 : 0, {3, 224, 224}, 10});
    const auto& parameters = graph.parameters();
    std::size_t next = 0;
    for (const Bucket& bucket : plan_buckets(graph)) {
      REQUIRE(bucket.first_parameter == next);
      CHECK(parameters[next].layer == bucket.first_layer);
      if (next > 0) CHECK(parameters[next - 1].layer < bucket.first_layer);
      next = bucket.end_parameter;
    }
    CHECK(next == parameters.size());
  }
}

TEST_CASE("a balanced worker makes room for larger shares only in memory that is spare") {
  const RunContext job{.workers = 8, .samples = 1'281'167, .classes = 1000};
  const Flags flags = flags_of("--batch-size 16 --balance 1");
  const Settings settings = choose_settings(flags, job);
  const Graph graph = build_network(settings.network);
  std::set<int> batches;
  for (std::uint64_t available = 500'000'000; available < 16'000'000'000;
       available += 250'000'000) {
    try {
      require_room(graph, flags, settings, job, 0, available);
    } catch (const Error&) {
      continue;
    }
    Settings grown = settings;
    grown.batch = largest_batch(graph, flags, settings, job, 0, 0, available, {});
    CHECK_NOTHROW(require_room(graph, flags, grown, job, 0, available));
    batches.insert(grown.batch);
  }
  CHECK(*batches.begin() == 16);
  CHECK(*batches.rbegin() == 64);
  CHECK(batches.size() > 10);
}

TEST_CASE("a model that cannot fit is refused with what would help") {
  const auto check = [](const std::string& line) {
    const Settings settings = choose(line);
    require_room(build_network(settings.network), flags_of(line), settings, {}, 0, 8'000'000'000);
  };
  CHECK_NOTHROW(check("--batch-size 16"));
  CHECK_NOTHROW(check("--batch-size 256 --num-epochs 0"));
  // Training would fit, in 6 GB, but not saving.
  CHECK_THROWS_WITH(require_room(build_network({"mlp", 0, {1, 8, 8}, 5'800'000}), flags_of(""),
                                 choose("--batch-size 1"), {.alone = true}, 0, 8'000'000'000),
                    Says("saving them 9.0 GB"));
  CHECK_THROWS_WITH(check("--batch-size 4096"),
                    Says("8.0 GB is free") && Says("Lower --batch-size"));
  CHECK_THROWS_WITH(check("--batch-size 1 --num-classes 16000000"), Says("smaller --network"));
}

}  // namespace
}  // namespace paceline
