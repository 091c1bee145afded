#include "common/base/version.h"

namespace paceline {

const char* build_name() { return PACELINE_BUILD; }

}  // namespace paceline
