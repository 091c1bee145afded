#pragma once

#include <initializer_list>
#include <string>
#include <string_view>
#include <vector>

namespace paceline::report {

// A piece of a page. Text of any origin converts to one that shows it as text, in an element or in
// a quoted attribute. Markup can come only from literals in the source.
class Html {
 public:
  // Longer text is cut short.
  static constexpr std::size_t kLongestText = 4000;

  struct Literal {
    consteval Literal(const char* literal) : markup(literal) {}
    std::string_view markup;
  };

  Html() = default;
  // Spells out control characters, those that turn the direction of writing, and bytes that are
  // not UTF-8.
  Html(std::string_view text);
  Html(const std::string& text) : Html(std::string_view(text)) {}
  Html(const char* text) : Html(std::string_view(text)) {}

  // Puts the parts in the places of "{}", in order.
  friend Html html(Literal pattern, std::initializer_list<Html> parts);

  Html& operator+=(const Html& more) {
    markup_ += more.markup_;
    return *this;
  }

  bool empty() const { return markup_.empty(); }
  const std::string& markup() const { return markup_; }

 private:
  std::string markup_;
};

Html html(Html::Literal pattern, std::initializer_list<Html> parts = {});

// The whole file. It loads nothing and runs nothing.
std::string document(const Html& title, const Html& body);

// Nothing if `content` is empty.
Html section(const Html& title, const Html& content);

Html note(const Html& text);

// A bar that is `fraction` full, and a figure beside it. `colour` is a class of the style sheet.
Html meter(double fraction, const char* colour, const Html& figure);

// Columns in which no row has anything are left out. On a phone each row becomes a block.
Html table(const std::vector<std::string>& headings, const std::vector<std::vector<Html>>& rows);

}  // namespace paceline::report
