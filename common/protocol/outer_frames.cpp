#include "common/protocol/outer_frames.h"

#include <isa-l/crc64.h>

#include <array>
#include <memory>

#include "common/tensor/block_codec.h"
#include "common/tensor/update_kernels.h"

namespace paceline {

std::optional<Payload> code_frame(std::span<const float> values, Coding coding) {
  const std::uint64_t count = coded_words(coding, values.size());
  const std::shared_ptr<float[]> memory(new float[count]);
  const std::span<float> words(memory.get(), count);
  const bool coded = has_blocks(coding)
                         ? encode_blocks(values, coding, words)
                         : all_finite(values) && encode(values, static_cast<DType>(coding), words);
  return coded ? std::optional(Payload{words, memory}) : std::nullopt;
}

std::span<const float> frame_values(const Payload& frame, Coding coding, std::span<float> spare) {
  if (coding == Coding::kFloat32) return frame.values;
  if (has_blocks(coding)) {
    decode_blocks(frame.values, coding, spare);
  } else {
    decode(frame.values, coding, 0, spare);
  }
  return spare;
}

bool subtract(std::span<const float> from, std::span<const float> amount,
              std::span<float> difference) {
  return weighted_sum(std::array{Term{from.data(), 1}, Term{amount.data(), -1}}, difference);
}

std::uint64_t checksum_of(std::span<const float> values) {
  return crc64_ecma_refl(0, reinterpret_cast<const unsigned char*>(values.data()),
                         values.size_bytes());
}

}  // namespace paceline
