#include "scheduler/report/json_view.h"

#include "common/base/json.h"

namespace paceline::report {

struct JsonView::Access {
  static const Json& json(const JsonView& view) {
    static const Json nothing;
    return view.exists() ? *static_cast<const Json*>(view.value_.get()) : nothing;
  }

  static JsonView within(const JsonView& whole, const Json& part) {
    JsonView view;
    view.value_ = std::shared_ptr<const void>(whole.value_, &part);
    return view;
  }
};

JsonView JsonView::parse(std::string_view text) {
  constexpr int kDeepest = 32;
  if (nests_deeper_than(kDeepest, text)) return {};
  auto json = std::make_shared<const Json>(try_parse_json(text));
  JsonView view;
  if (!json->is_discarded()) view.value_ = std::move(json);
  return view;
}

bool JsonView::is_object() const { return Access::json(*this).is_object(); }

bool JsonView::is_number() const { return Access::json(*this).is_number(); }

bool JsonView::is_null() const { return exists() && Access::json(*this).is_null(); }

JsonView JsonView::operator[](const char* name) const {
  const Json& json = Access::json(*this);
  const auto found = json.find(name);
  return found == json.end() ? JsonView() : Access::within(*this, *found);
}

std::vector<JsonView> JsonView::items() const {
  std::vector<JsonView> items;
  if (const Json& json = Access::json(*this); json.is_array()) {
    for (const Json& item : json) items.push_back(Access::within(*this, item));
  }
  return items;
}

std::vector<std::pair<std::string, JsonView>> JsonView::members() const {
  std::vector<std::pair<std::string, JsonView>> members;
  if (!is_object()) return members;
  for (const auto& [name, value] : Access::json(*this).get_ref<const Json::object_t&>()) {
    members.emplace_back(name, Access::within(*this, value));
  }
  return members;
}

double JsonView::number(double otherwise) const {
  return is_number() ? Access::json(*this).get<double>() : otherwise;
}

bool JsonView::is_true() const {
  const Json& json = Access::json(*this);
  return json.is_boolean() && json.get<bool>();
}

std::string JsonView::text() const {
  const Json& json = Access::json(*this);
  if (json.is_string()) return json.get<std::string>();
  return json.is_number() || json.is_boolean() ? to_line(json) : "";
}

}  // namespace paceline::report
