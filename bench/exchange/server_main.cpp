// One shard sums and applies the gradients of several workers from their memory, with no socket in
// between, on one thread and then on more.

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <vector>

#include "common/base/clock.h"
#include "common/base/error.h"
#include "common/base/page_pool.h"
#include "common/base/random.h"
#include "common/files/host_resources.h"
#include "common/program/command_line.h"
#include "common/program/program.h"
#include "server/shard.h"
#include "worker/kvstore/exchange/client.h"

namespace paceline {
namespace {

struct Options {
  int workers = 4;
  std::uint64_t elements = 25'557'032;  // ResNet-50's
  int steps = 10;
  int runs = 3;
  int threads = available_cores();
  std::string optimizer = "sgd";
  std::string wire_dtype = "float32";
};

struct Memory {
  std::span<float> all;  // the gradient, then the weights
  std::span<float> weights() const { return all.last(all.size() / 2); }
};

wire::ToMember welcome(int rank, int workers) {
  wire::ToMember message;
  message.mutable_welcome()->set_rank(rank);
  message.mutable_welcome()->set_workers(workers);
  message.mutable_welcome()->add_servers();
  return message;
}

// Returns the median time that the shard takes for a step.
Seconds time_steps(const Options& options, int threads, const std::vector<Memory>& memories) {
  Shard shard(welcome(0, options.workers), available_memory(), threads);
  wire::Declaration declaration;
  declaration.add_keys()->add_shape(options.elements);
  std::vector<Client> clients;
  for (int rank = 0; rank < options.workers; ++rank) {
    wire::Attachment attachment;
    attachment.set_worker(rank);
    shard.attach(attachment, std::as_writable_bytes(memories[rank].all));
    clients.emplace_back(welcome(rank, options.workers)).declare(declaration);
    clients.back().set_reach(0, 1);
  }
  const DType type = parse_dtype(options.wire_dtype);
  const KeyRequest request{
      .kind = wire::Request::PUSH_PULL,
      .mean = true,
      .optimizer = {.rule = options.optimizer == "adam" ? UpdateRule::kAdam : UpdateRule::kSgd,
                    .momentum = 0.9F},
      .coding = coding_of(type),
      .reply_type = type};
  const Buffers buffers{.source = {.address = SharedAddress{}},
                        .target = {.address = SharedAddress{0, options.elements * sizeof(float)}}};
  std::vector<Seconds> times;
  for (int step = 0; step < options.steps; ++step) {
    const Time begin = Clock::now();
    for (Client& client : clients) {
      for (std::uint32_t slice = 0; slice < count_slices(options.elements); ++slice) {
        client.start({request, buffers, slice});
      }
      while (auto packet = client.next_request(0)) shard.receive(std::move(*packet));
    }
    while (shard.work(kServerSliceElements * threads)) continue;
    for (int rank = 0; rank < options.workers; ++rank) {
      while (const auto reply = shard.next_reply(rank)) clients[rank].receive(0, *reply);
    }
    times.push_back(Clock::now() - begin);
  }
  std::ranges::sort(times);
  return times[times.size() / 2];
}

void measure(const Options& options) {
  const std::uint64_t bytes = options.elements * sizeof(float) * (2 * options.workers + 4);
  if (bytes > available_memory()) fail("that many workers and elements do not fit in memory");
  PagePool pool;
  std::vector<Memory> memories;
  Random random(1);
  for (int rank = 0; rank < options.workers; ++rank) {
    memories.push_back({pool.allocate_floats(2 * options.elements)});
    for (float& value : memories.back().all) value = static_cast<float>(random.uniform(-1, 1));
  }
  std::vector<int> counts;
  for (int threads = 1; threads < options.threads; threads *= 2) counts.push_back(threads);
  counts.push_back(options.threads);
  std::vector<std::vector<double>> times(counts.size());
  std::vector<float> first;
  for (int run = 0; run < options.runs; ++run) {
    for (std::size_t i = 0; i < counts.size(); ++i) {
      const std::span<float> weights = memories.back().weights();
      std::ranges::fill(weights, 0.0F);
      times[i].push_back(1000 * time_steps(options, counts[i], memories).count());
      if (first.empty()) first.assign(weights.begin(), weights.end());
      if (std::memcmp(first.data(), weights.data(), weights.size_bytes()) != 0) {
        fail("{} threads gave other weights than one", counts[i]);
      }
    }
  }
  for (std::size_t i = 0; i < counts.size(); ++i) {
    std::ranges::sort(times[i]);
    const double median = times[i][options.runs / 2];
    fmt::print("threads {}: {:.1f} ms a step ({:.1f}-{:.1f}), {:.2f}x\n", counts[i], median,
               times[i].front(), times[i].back(), times[0][options.runs / 2] / median);
  }
}

}  // namespace
}  // namespace paceline

int main(int argc, char** argv) {
  using namespace paceline;
  return run_program([&] {
    Options options;
    CommandLine flags("paceline-bench-server", "Times a server's updates on one and more threads.");
    flags.number("-n,--workers", options.workers, {1, 256}, "whose gradients are summed");
    flags.number("--elements", options.elements, {1, 1e10}, "in the shard");
    flags.number("--steps", options.steps, {1, 1e6}, "in a run");
    flags.number("--runs", options.runs, {1, 1000}, "for each number of threads, in turn");
    flags.number("--threads", options.threads, {1, 256}, "the most to try");
    flags.choice("--optimizer", options.optimizer, {"sgd", "adam"}, "SGD has momentum");
    flags.choice("--wire-dtype", options.wire_dtype, dtype_names(), "to round to, both ways");
    if (flags.parse(argc, argv)) measure(options);
    return 0;
  });
}
