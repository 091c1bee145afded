// The input as a checkpoint's manifest, and again with its checksum put right.

#include "common/run/checkpoint_manifest.h"
#include "tests/fuzz/memory_file.h"

namespace paceline::test {
namespace {

void parse_and_format(std::string_view text) {
  std::string again;
  Manifest manifest;
  allow_refusal([&] {
    manifest = parse_manifest(text);
    again = format_manifest(manifest);
  });
  invariant(again.empty() || parse_manifest(again) == manifest, "a manifest changes on its way");
}

}  // namespace
}  // namespace paceline::test

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  const std::string_view text(reinterpret_cast<const char*>(data), size);
  paceline::test::parse_and_format(text);
  paceline::test::parse_and_format(paceline::seal_manifest(text.substr(text.find('\n') + 1)));
  return 0;
}
