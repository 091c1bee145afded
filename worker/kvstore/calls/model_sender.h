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
  void send(std::span<const ModelTensor> tensors);

 private:
  void await_room(wire::ModelPart::Stage stage, std::span<const ModelTensor> sent = {});

  JobConnection* job_;
  std::mutex sending_;
};

}  // namespace paceline
