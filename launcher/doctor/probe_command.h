#pragma once

namespace paceline {

// Holds a wire::ProbeRequest in base64. Unlike arguments, other users cannot read it.
inline constexpr const char* kProbeVariable = "PACELINE_PROBE";

// `paceline probe`, which the doctor runs on a host. It prints one wire::ProbeResult as an agent's
// line.
int probe_command();

}  // namespace paceline
