#include "worker/device/cpu/cpu_kernel.h"

#include "common/base/error.h"
#include "worker/device/cpu/cpu_stream.h"

namespace paceline::cpu {

Launch CpuKernel::describe(const Operands& operands, const Pass& pass, Workspace& workspace) const {
  invariant(pass.live >= 1 && pass.live <= spec_.batch, "the live count must fit the batch");
  return {.input = static_cast<const float*>(operands.input),
          .addend = static_cast<const float*>(operands.addend),
          .output = static_cast<float*>(operands.output),
          .output_gradient = static_cast<float*>(operands.output_gradient),
          .input_gradient = static_cast<float*>(operands.input_gradient),
          .parameters = operands.parameters,
          .gradients = operands.gradients,
          .pass = pass,
          .input_count = spec_.input.size() * pass.live,
          .output_count = spec_.output.size() * pass.live,
          .workspace = workspace};
}

void CpuKernel::forward(Stream& stream, const Operands& operands, const Pass& pass) {
  auto& queue = dynamic_cast<CpuStream&>(stream);
  queue.enqueue(
      [this, launch = describe(operands, pass, queue.workspace())] { run_forward(launch); });
}

void CpuKernel::backward(Stream& stream, const Operands& operands, const Pass& pass) {
  auto& queue = dynamic_cast<CpuStream&>(stream);
  queue.enqueue(
      [this, launch = describe(operands, pass, queue.workspace())] { run_backward(launch); });
}

}  // namespace paceline::cpu
