#pragma once

// Between our own types and their protobuf forms.

#include <cstdint>
#include <string>
#include <string_view>

#include "common/tensor/optimizer.h"
#include "common/tensor/tensor_layout.h"
#include "proto/keys.pb.h"

namespace paceline {

wire::Optimizer to_wire(const Optimizer& optimizer);

// Throws Error for a rule that this build does not know.
Optimizer from_wire(const wire::Optimizer& optimizer);

void set_layout(wire::Key& key, const TensorLayout& layout);

// Throws Error if the layout contradicts itself.
TensorLayout layout_of(const wire::Key& key);

// For messages that name a difference.
std::string describe(const Optimizer& optimizer);
std::string describe(const wire::Key& key);

std::string nonfinite_gradient_message(int worker, std::string_view key, std::uint64_t step);

}  // namespace paceline
