#include "worker/train/loop/validation.h"

#include <algorithm>

namespace paceline {

std::optional<Score> score_validation(Model& model, Feed& feed, Range share, int batch,
                                      KVStore& store) {
  const auto size = static_cast<std::uint64_t>(batch);
  std::uint64_t requested = share.begin;
  Score total;
  for (std::uint64_t taken = share.begin; taken < share.end; taken += size) {
    for (; requested < std::min(share.end, taken + Feed::kDepth * size); requested += size) {
      feed.request(0, {requested, std::min(requested + size, share.end)});
    }
    feed.take([&](const BatchView& samples) { model.upload(samples); });
    // Nothing else here would notice that the job has failed.
    store.wait_all();
    if (store.stop_requested()) {
      if (taken > share.begin) model.finish();
      for (taken += size; taken < requested; taken += size) feed.take([](const BatchView&) {});
      return std::nullopt;
    }
    model.evaluate();
    if (taken > share.begin) total += model.finish();
  }
  if (share.size() > 0) total += model.finish();
  return total;
}

}  // namespace paceline
