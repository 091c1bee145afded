#include "scheduler/report/json_view.h"

#include "common/base/json.h"

namespace paceline::report {

const Json& JsonView::json() const {
  static const Json nothing;
  return exists() ? *value_ : nothing;
}

JsonView JsonView::view_of(const Json& part) const {
  JsonView view;
  view.value_ = {value_, &part};
  return view;
}

JsonView JsonView::parse(std::string_view text) {
  constexpr int kDeepest = 32;
  if (nests_deeper_than(kDeepest, text)) return {};
  auto parsed = std::make_shared<const Json>(try_parse_json(text));
  JsonView view;
  if (!parsed->is_discarded()) view.value_ = std::move(parsed);
  return view;
}

bool JsonView::is_object() const { return json().is_object(); }
bool JsonView::is_number() const { return json().is_number(); }
bool JsonView::is_null() const { return exists() && json().is_null(); }
bool JsonView::is_true() const { return json().is_boolean() && json().get<bool>(); }

JsonView JsonView::operator[](const char* name) const {
  const auto found = json().find(name);
  return found == json().end() ? JsonView() : view_of(*found);
}

std::vector<JsonView> JsonView::items() const {
  std::vector<JsonView> items;
  if (!json().is_array()) return items;
  for (const Json& item : json()) items.push_back(view_of(item));
  return items;
}

std::vector<std::pair<std::string, JsonView>> JsonView::members() const {
  std::vector<std::pair<std::string, JsonView>> members;
  if (!is_object()) return members;
  for (const auto& [name, value] : json().get_ref<const Json::object_t&>()) {
    members.emplace_back(name, view_of(value));
  }
  return members;
}

double JsonView::number(double otherwise) const {
  return is_number() ? json().get<double>() : otherwise;
}

std::string JsonView::text() const {
  if (json().is_string()) return json().get<std::string>();
  return is_number() || json().is_boolean() ? to_line(json()) : "";
}

}  // namespace paceline::report
