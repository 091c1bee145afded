#pragma once

#include <cstddef>
#include <limits>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace paceline::report {

// A figure that a run's files do not give.
inline constexpr double kUnknown = std::numeric_limits<double>::quiet_NaN();

// Reads JSON that may be old, torn or edited. Whatever is missing or of another type reads as
// nothing, so no call throws.
class JsonView {
 public:
  JsonView() = default;
  static JsonView parse(std::string_view text);

  bool is_object() const;
  bool is_number() const;
  bool is_null() const;
  bool exists() const { return value_ != nullptr; }

  JsonView operator[](const char* name) const;
  std::vector<JsonView> items() const;
  std::vector<std::pair<std::string, JsonView>> members() const;

  double number(double otherwise = kUnknown) const;
  bool is_true() const;
  // Of a string, a number or a boolean.
  std::string text() const;

 private:
  const nlohmann::ordered_json& json() const;
  JsonView view_of(const nlohmann::ordered_json& part) const;

  std::shared_ptr<const nlohmann::ordered_json> value_;  // shares ownership of the whole document
};

}  // namespace paceline::report
