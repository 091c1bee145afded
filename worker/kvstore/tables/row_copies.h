#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <span>

#include "common/table/rows.h"
#include "worker/device/device.h"
#include "worker/kvstore/accounts.h"
#include "worker/kvstore/tensor_view.h"

namespace paceline {

// Copies between a program's tensors, of any type and place, and float32 on the host. Each call
// waits for its device. Any thread may call.
class RowCopies {
 public:
  explicit RowCopies(Accounts& accounts) : accounts_(&accounts) {}

  // The elements from number `first` on.
  void read(const TensorView& from, std::uint64_t first, std::span<float> to);

  // Puts each row at its id, and zeros everywhere else.
  void scatter(const RowsView& rows, std::size_t width, const MutableTensorView& to);

 private:
  void on_device(const TensorView& tensor, const std::function<void(Stream&)>& work);

  Accounts* accounts_;
  std::mutex mutex_;
  std::map<const Device*, std::unique_ptr<Stream>> streams_;
};

}  // namespace paceline
