#pragma once

// The two features of a tf.train.Example that make it a labelled image. The wire format is walked
// here, not parsed by protobuf, so that finding a label does not read the image from the disk.

#include <cstdint>
#include <functional>

namespace paceline {

struct ExampleFields {
  std::uint64_t image_offset = 0;  // within the message
  std::uint64_t image_bytes = 0;
  std::uint64_t labels = 0;  // at least one
  std::int64_t label = 0;    // the one that was asked for, if there are so many
};

// `byte_at` gives the bytes of a message of `size`. The image is image/encoded, or else image; the
// labels are image/class/label, or else label. Throws DamagedData, which lists the keys if one is
// lacking.
ExampleFields parse_example(std::uint64_t size,
                            const std::function<std::uint8_t(std::uint64_t)>& byte_at,
                            int label_index = 0);

}  // namespace paceline
