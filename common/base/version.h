#pragma once

namespace paceline {

// The version and a digest of the message schemas, such as "0.1.0+3fa9c2d1". Members must agree.
const char* build_name();

}  // namespace paceline
