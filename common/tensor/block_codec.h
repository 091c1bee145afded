#pragma once

// int8 and int4. Each block of kBlockElements has a bfloat16 scale, the least that lets its largest
// value be 127 or 7 times that, and each value becomes the nearest multiple. The scales come first,
// padded to a word. A short block is padded with zeros. In int4, byte i of a block holds element i
// in its low half and element i + 64 in its high half, each plus 8. All instruction sets agree.

#include <span>

#include "common/tensor/codec.h"

namespace paceline {

// `words` has the size that coded_words gives. Returns false, and leaves them unspecified, if a
// value is not finite or within a factor of four of being so.
bool encode_blocks(std::span<const float> values, Coding coding, std::span<float> words);

// Exact.
void decode_blocks(std::span<const float> words, Coding coding, std::span<float> values);

}  // namespace paceline
