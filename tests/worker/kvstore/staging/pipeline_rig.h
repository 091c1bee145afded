#pragma once

#include <exception>
#include <functional>
#include <utility>
#include <vector>

#include "worker/kvstore/staging/pipeline.h"

namespace paceline {

// A pipeline whose transfers go to a function, which must tell it when they have finished.
struct PipelineRig : TransferSender, Pipeline::Owner {
  using Exchange = std::function<void(const std::vector<Transfer>&)>;

  PipelineRig(const KeyTable::Rules& rules, Exchange function)
      : exchange(std::move(function)), keys(rules, arena) {}

  void start(std::vector<Transfer> transfers) final { exchange(transfers); }
  void on_failure(const std::exception_ptr& failure) final { pipeline.cancel(failure); }

  Exchange exchange;
  Arena arena{[](std::uint32_t, std::size_t bytes) { return Mapping::anonymous(bytes); }};
  KeyTable keys;
  Pipeline pipeline{true, arena, keys, *this, *this};
};

}  // namespace paceline
