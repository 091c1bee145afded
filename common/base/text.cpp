#include "common/base/text.h"

#include <utf8.h>

#include <algorithm>
#include <boost/algorithm/string/case_conv.hpp>

#include "common/base/error.h"

namespace paceline {

bool is_utf8(std::string_view text) { return utf8::is_valid(text.begin(), text.end()); }

std::string_view require_text(std::string_view bytes, std::string_view file) {
  const auto bad =
      std::find_if(bytes.begin(), utf8::find_invalid(bytes.begin(), bytes.end()),
                   [](unsigned char byte) { return byte < '\t' || (byte > '\r' && byte < ' '); });
  if (bad != bytes.end()) {
    fail(
        "{} is not UTF-8 text: line {} has the byte {:#04x}.\n"
        "  Save it as UTF-8, or convert it: iconv -f UTF-16 -t UTF-8 OLD > NEW\n"
        "  Give -f the file's own encoding, such as CP1252, if it is not Windows' UTF-16.",
        file, std::count(bytes.begin(), bad, '\n') + 1, static_cast<unsigned char>(*bad));
  }
  return bytes.substr(utf8::starts_with_bom(bytes.begin(), bytes.end()) ? sizeof(utf8::bom) : 0);
}

std::string lower_case(std::string text) {
  boost::to_lower(text, std::locale::classic());
  return text;
}

}  // namespace paceline
