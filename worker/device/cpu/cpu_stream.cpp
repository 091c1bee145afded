#include "worker/device/cpu/cpu_stream.h"

#include <omp.h>
#include <pthread.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <future>
#include <utility>
#include <vector>

#include "common/base/error.h"
#include "common/tensor/update_kernels.h"

namespace paceline::cpu {
namespace {

// Becomes ready, with the stream's failure, when the stream gets there.
using Point = std::shared_future<std::string>;

class CpuEvent final : public Event {
 public:
  void synchronize() override {
    if (const Point last = point(); last.valid()) last.wait();
  }

  Point point() const {
    const std::scoped_lock lock(mutex_);
    return point_;
  }

  void set_point(Point point) {
    const std::scoped_lock lock(mutex_);
    point_ = std::move(point);
  }

 private:
  mutable std::mutex mutex_;
  Point point_;
};

Point mark(Stream& stream) {
  const auto reached = std::make_shared<std::promise<std::string>>();
  Point point = reached->get_future().share();
  stream.then([reached](const std::string& failure) { reached->set_value(failure); });
  return point;
}

// Works in blocks that stay in the first-level cache. Returns whether the total is finite.
bool scaled_sum(std::span<const void* const> terms, DType type, float factor,
                std::span<float> total) {
  constexpr std::size_t kBlock = 2048;
  std::array<float, kBlock> partial;
  std::array<float, kBlock> widened;
  bool finite = true;
  for (std::size_t start = 0; start < total.size(); start += kBlock) {
    const std::size_t count = std::min(kBlock, total.size() - start);
    const auto read = [&](const void* term, std::span<float> spare) -> const float* {
      if (type == DType::kFloat32) return static_cast<const float*>(term) + start;
      widen(static_cast<const std::byte*>(term) + start * size_of(type), type, spare.first(count));
      return spare.data();
    };
    const float* sum = read(terms.front(), partial);
    for (const void* term : terms.subspan(1)) {
      weighted_sum(std::array{Term{sum}, Term{read(term, widened)}}, {partial.data(), count});
      sum = partial.data();
    }
    finite = weighted_sum(std::array{Term{sum, factor}}, total.subspan(start, count)) && finite;
  }
  return finite;
}

// Works in blocks, so that the scaled gradient never leaves the cache.
void apply(const WeightUpdate& update) {
  constexpr std::size_t kBlock = 16384;
  std::vector<float> gradient(std::min(kBlock, update.count));
  const auto scale = [&](const WeightUpdate& block) {
    return scaled_sum({&block.gradient, 1}, block.gradient_type, block.factor,
                      {gradient.data(), block.count});
  };
  for (std::size_t first = 0; update.nonfinite != nullptr && first < update.count;
       first += kBlock) {
    if (!scale(update.slice(first, kBlock))) *update.nonfinite = 1;
  }
  const bool skipped = update.nonfinite != nullptr && *update.nonfinite != 0;
  for (std::size_t first = 0; first < update.count; first += kBlock) {
    const WeightUpdate block = update.slice(first, kBlock);
    if (!skipped) {
      scale(block);
      if (block.clip != 1) {
        weighted_sum(std::array{Term{gradient.data(), block.clip}}, {gradient.data(), block.count});
      }
      apply_update(block.step, {block.weights, gradient.data(), block.first_moment,
                                block.second_moment, block.count});
    }
    if (block.output != nullptr)
      narrow({block.weights, block.count}, block.output_type, block.output);
  }
}

void square(const SquareSum& sum) {
  std::vector<float> scaled(std::min(kSquareBlock, sum.count));
  for (std::size_t block = 0; block < count_square_blocks(sum.count); ++block) {
    const std::size_t first = block * kSquareBlock;
    const void* values = static_cast<const std::byte*>(sum.values) + first * size_of(sum.type);
    const std::span<float> own(scaled.data(), std::min(kSquareBlock, sum.count - first));
    scaled_sum({&values, 1}, sum.type, sum.factor, own);
    partial_squares(own, std::span<double, kPartialSquares>(sum.partials + block * kPartialSquares,
                                                            kPartialSquares));
  }
}

}  // namespace

std::unique_ptr<Event> make_event() { return std::make_unique<CpuEvent>(); }

CpuStream::CpuStream(const CpuDeviceOptions& options) : before_work_(options.before_work) {
  post([threads = options.threads] {
    ::pthread_setname_np(::pthread_self(), "cpu-stream");
    // Results depend on the size of the team, so the environment must not change it.
    omp_set_dynamic(0);
    omp_set_num_threads(threads);
  });
}

CpuStream::~CpuStream() { mark(*this).wait(); }

void CpuStream::post(std::function<void()> task) {
  // The task may be what lets another thread destroy the stream, which then waits for this lock.
  const std::scoped_lock lock(posting_);
  thread_.post(0, std::move(task));
}

void CpuStream::enqueue(std::function<void()> work) {
  post([this, work = std::move(work)] {
    if (!failure_.empty()) return;
    try {
      if (before_work_) before_work_();
      work();
    } catch (const std::exception& error) {
      failure_ = *error.what() != '\0' ? error.what() : "work on the CPU device failed";
    }
  });
}

void CpuStream::record(Event& event) { dynamic_cast<CpuEvent&>(event).set_point(mark(*this)); }

void CpuStream::wait(const Event& event) {
  Point point = dynamic_cast<const CpuEvent&>(event).point();
  if (!point.valid()) return;
  post([this, point = std::move(point)] {
    const std::string& failure = point.get();
    if (failure_.empty()) failure_ = failure;
  });
}

void CpuStream::then(std::function<void(const std::string& failure)> callback) {
  post([this, callback = std::move(callback)] { callback(failure_); });
}

void CpuStream::synchronize() {
  const Point point = mark(*this);
  if (!point.get().empty()) throw Error(point.get());
}

void CpuStream::copy(const void* from, void* to, std::size_t bytes) {
  if (bytes != 0) enqueue([=] { std::memmove(to, from, bytes); });
}

void CpuStream::copy_rows(const void* from, void* to, const StridedRows& rows) {
  enqueue([=] {
    for (std::size_t row = 0; row < rows.count; ++row) {
      std::memcpy(static_cast<std::byte*>(to) + row * rows.to_pitch,
                  static_cast<const std::byte*>(from) + row * rows.from_pitch, rows.bytes);
    }
  });
}

void CpuStream::zero(void* memory, std::size_t bytes) {
  if (bytes != 0) enqueue([=] { std::memset(memory, 0, bytes); });
}

void CpuStream::sum(std::span<const void* const> terms, DType type, float factor, float* total,
                    std::size_t count) {
  invariant(!terms.empty(), "a sum needs a term");
  enqueue([=, copied = std::vector(terms.begin(), terms.end())] {
    scaled_sum(copied, type, factor, {total, count});
  });
}

void CpuStream::narrow(const float* from, DType type, void* to, std::size_t count,
                       std::uint32_t* too_large) {
  enqueue([=] {
    if (too_large != nullptr && std::any_of(from, from + count, overflows_float16)) *too_large = 1;
    paceline::narrow({from, count}, type, to);
  });
}

void CpuStream::update(std::span<const WeightUpdate> updates) {
  enqueue([copied = std::vector(updates.begin(), updates.end())] {
    for (const WeightUpdate& update : copied) apply(update);
  });
}

void CpuStream::sum_squares(std::span<const SquareSum> sums) {
  enqueue([copied = std::vector(sums.begin(), sums.end())] {
    for (const SquareSum& sum : copied) square(sum);
  });
}

}  // namespace paceline::cpu
