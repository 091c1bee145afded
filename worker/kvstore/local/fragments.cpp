#include "worker/kvstore/local/fragments.h"

#include <algorithm>
#include <map>

namespace paceline {
namespace {

// The same fragments as often, but each spread over the whole tensor.
std::vector<std::size_t> in_stripes(const std::vector<std::size_t>& owners) {
  struct Share {
    std::size_t due = 0;
    std::size_t dealt = 0;
  };
  std::map<std::size_t, Share> shares;
  for (const std::size_t fragment : owners) ++shares[fragment].due;
  // Wide stripes are copied from a device in fewer pieces.
  const std::size_t width = std::clamp<std::size_t>(owners.size() / 128, 1, 64);
  std::vector<std::size_t> dealt;
  while (dealt.size() < owners.size()) {
    auto& [fragment, share] = *std::ranges::min_element(shares, {}, [](const auto& each) {
      return static_cast<double>(each.second.dealt) / static_cast<double>(each.second.due);
    });
    const std::size_t count = std::min(width, share.due - share.dealt);
    dealt.insert(dealt.end(), count, fragment);
    share.dealt += count;
  }
  return dealt;
}

}  // namespace

Fragments::Fragments(std::span<const LocalTensor> tensors, std::uint64_t count) : members_(count) {
  std::uint64_t total = 0;
  for (const LocalTensor& tensor : tensors) {
    tensors_.push_back({total, element_count(tensor.layout.shape)});
    total += tensors_.back().count;
  }
  std::vector<std::uint64_t> sizes(count);
  for (std::uint32_t tensor = 0; tensor < tensors.size(); ++tensor) {
    const auto [start, elements] = tensors_[tensor];
    first_chunks_.push_back(static_cast<std::uint32_t>(chunks_.size()));
    std::vector<std::size_t> owners;
    for (std::uint64_t offset = 0; offset < elements; offset += kChunkElements) {
      const Extent extent{offset, std::min(kChunkElements, elements - offset)};
      chunks_.push_back(
          {tensor, static_cast<std::uint32_t>(owners.size()), extent, tensors[tensor].averaged});
      owners.push_back((start + offset + extent.count / 2) * count / total);
    }
    std::uint32_t chunk = first_chunks_.back();
    for (const std::size_t fragment : in_stripes(owners)) {
      largest_ = std::max(largest_, sizes[fragment] += chunks_[chunk].extent.count);
      members_[fragment].push_back(chunk++);
    }
  }
}

}  // namespace paceline
