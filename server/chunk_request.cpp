#include "server/chunk_request.h"

#include <utility>

#include "common/base/error.h"

namespace paceline {

void ChunkRequest::answer_only() {
  RequestTerms rest = *terms;
  rest.pushes = false;
  terms = std::make_shared<RequestTerms>(rest);
  pushed = {};
}

void RequestReader::begin(const wire::Request& request, std::uint64_t elements) {
  RequestTerms terms = read_terms(request, worker_);
  if (joining_ && terms.pushes) fail("it pushed before it entered the job");
  if (terms.shared_source && terms.coding == Coding::kTwoBit) {
    fail("2bit values cannot lie in shared memory");
  }
  has_values_ = terms.initialises || (terms.pushes && terms.weight > 0);
  terms.initialises = terms.initialises && !joining_;
  terms_ = std::make_shared<RequestTerms>(terms);
  source_ = request.has_source() ? locate(request.source(), elements, segments_) : nullptr;
  target_ = request.has_target() ? locate(request.target(), elements, segments_) : nullptr;
}

ChunkRequest RequestReader::read(Extent extent) {
  ChunkRequest chunk_request{.terms = terms_};
  if (terms_->pulls && target_ != nullptr) chunk_request.target = target_ + extent.offset;
  if (!has_values_) return chunk_request;
  if (source_ != nullptr) {
    chunk_request.pushed.values = {source_ + extent.offset, extent.count};
    return chunk_request;
  }
  if (frames_.empty() ||
      frames_.front().values.size() != coded_words(terms_->coding, extent.count)) {
    fail("a frame is missing or has the wrong size");
  }
  chunk_request.pushed = std::move(frames_.front());
  frames_ = frames_.subspan(1);
  return chunk_request;
}

void RequestReader::finish() const {
  if (!frames_.empty()) fail("{} frames belong to no chunk", frames_.size());
}

}  // namespace paceline
