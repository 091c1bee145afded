#pragma once

// The two features of a tf.train.Example that make it a labelled image. The wire format is walked
// here, not parsed by protobuf, so that finding a label does not read the image from the disk.

#include <cstdint>
#include <functional>

namespace paceline {

struct ExampleFields {
  std::uint64_t image_offset = 0;  // within the message
  std::uint64_t image_bytes = 0;
  std::int64_t label = 0;
};

// `byte_at` gives the bytes of a message of `size`. The image is image/encoded, or else image; the
// label is the first of image/class/label, or else of label. Throws DamagedData.
ExampleFields parse_example(std::uint64_t size,
                            const std::function<std::uint8_t(std::uint64_t)>& byte_at);

}  // namespace paceline
