#include "scheduler/report/html.h"

#include <fmt/core.h>
#include <utf8.h>

#include <algorithm>

#include "common/base/error.h"
#include "scheduler/report/figures.h"
#include "scheduler/report/style.h"

namespace paceline::report {
namespace {

constexpr const char* kMeterStart = "<span class=\"meter\">";

bool disturbs_text(std::uint32_t code) {
  return (code < 0x20 && code != '\n' && code != '\t') || (code >= 0x7F && code < 0xA0) ||
         (code >= 0x202A && code <= 0x202E) || (code >= 0x2066 && code <= 0x2069);
}

}  // namespace

Html::Html(std::string_view text) {
  auto invalid = utf8::find_invalid(text.begin(), text.end());
  for (auto next = text.begin(); next != text.end();) {
    if (markup_.size() >= kLongestText) {
      markup_ += "…";
      break;
    }
    if (next == invalid) {
      markup_ += fmt::format("\\x{:02x}", static_cast<unsigned char>(*next));
      invalid = utf8::find_invalid(++next, text.end());
      continue;
    }
    const auto start = next;
    const std::uint32_t code = utf8::unchecked::next(next);
    if (disturbs_text(code)) {
      markup_ += code < 0x80 ? fmt::format("\\x{:02x}", code) : fmt::format("\\u{:04x}", code);
    } else if (code == '&' || code == '<' || code == '>' || code == '"' || code == '\'') {
      markup_ += fmt::format("&#{};", code);
    } else {
      markup_.append(start, next);
    }
  }
}

Html html(Html::Literal pattern, std::initializer_list<Html> parts) {
  Html whole;
  std::string_view rest = pattern.markup;
  for (const Html& part : parts) {
    const std::size_t place = rest.find("{}");
    invariant(place != std::string_view::npos, "a pattern has fewer places than parts");
    whole.markup_ += rest.substr(0, place);
    whole += part;
    rest.remove_prefix(place + 2);
  }
  invariant(rest.find("{}") == std::string_view::npos, "a pattern has more places than parts");
  whole.markup_ += rest;
  return whole;
}

std::string document(const Html& title, const Html& body) {
  return html(
             "<!DOCTYPE html>\n<html lang=\"en\"><head><meta charset=\"utf-8\">\n"
             "<meta http-equiv=\"Content-Security-Policy\" "
             "content=\"default-src 'none'; style-src 'unsafe-inline'\">\n"
             "<meta name=\"viewport\" content=\"width=device-width, initial-scale=1\">\n"
             "<title>{}</title>\n<style>{}</style></head>\n<body><main>\n{}</main></body></html>\n",
             {title, html(kStyle), body})
      .markup();
}

Html section(const Html& title, const Html& content) {
  return content.empty() ? Html() : html("<section><h2>{}</h2>\n{}</section>\n", {title, content});
}

Html note(const Html& text) { return html("<p class=\"note\">{}</p>\n", {text}); }

Html meter(double fraction, const char* colour, const Html& figure) {
  return html(
      R"({}<span>{}</span><span class="bar"><i class="{}" style="width:{}"></i></span></span>)",
      {html(kMeterStart), figure, colour, css_percent(fraction)});
}

Html table(const std::vector<std::string>& headings, const std::vector<std::vector<Html>>& rows) {
  if (rows.empty()) return {};
  Html head;
  std::vector<Html> lines(rows.size());
  for (std::size_t column = 0; column < headings.size(); ++column) {
    const auto blank = [&](const std::vector<Html>& row) { return row.at(column).empty(); };
    if (std::all_of(rows.begin(), rows.end(), blank)) continue;
    const bool has_meter = std::any_of(rows.begin(), rows.end(), [&](const std::vector<Html>& row) {
      return row[column].markup().starts_with(kMeterStart);
    });
    const Html kind = has_meter ? html(" class=\"gauge\"") : Html();
    head += html("<th scope=\"col\"{}>{}</th>", {kind, headings[column]});
    for (std::size_t row = 0; row < rows.size(); ++row) {
      const Html& cell = blank(rows[row]) ? Html("–") : rows[row][column];
      lines[row] += column == 0
                        ? html("<th scope=\"row\">{}</th>", {cell})
                        : html("<td data-label=\"{}\"{}>{}</td>", {headings[column], kind, cell});
    }
  }
  Html body;
  for (const Html& line : lines) body += html("<tr>{}</tr>\n", {line});
  return html("<table><thead><tr>{}</tr></thead><tbody>\n{}</tbody></table>\n", {head, body});
}

}  // namespace paceline::report
