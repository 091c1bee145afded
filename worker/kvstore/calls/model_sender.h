#pragma once

#include <mutex>
#include <span>

#include "worker/kvstore/calls/job_connection.h"
#include "worker/kvstore/requests.h"

namespace paceline {

// Streams a safetensors file to the scheduler, no faster than that writes it. Any thread may call.
class ModelSender {
 public:
  // `job` must outlive this.
  explicit ModelSender(JobConnection& job) : job_(&job) {}

  // As KVStore::save_model.
  void send(std::span<const ModelTensor> tensors, std::span<const ModelTable> tables);

 private:
  void await_room(const wire::ModelPart& part);

  JobConnection* job_;
  std::mutex sending_;
};

}  // namespace paceline
