#pragma once

#include <cstdint>
#include <functional>
#include <initializer_list>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "common/program/member_config.h"

namespace paceline {

// The values that a numeric flag takes, both ends included.
struct Bounds {
  double lowest = 0;
  double highest = 1e9;
};

// Flags, parsed by CLI11, with Paceline's messages. A repeated flag takes its last value. The
// variables given must outlive `parse`.
class CommandLine {
 public:
  CommandLine(const std::string& program, const std::string& purpose);
  CommandLine(const CommandLine&) = delete;
  CommandLine& operator=(const CommandLine&) = delete;
  ~CommandLine();

  // Later flags appear under this heading in the help.
  void section(const std::string& heading);

  // `names` is a list such as "-n,--num-workers". An empty `help` hides the flag.
  void text(const std::string& names, std::string& value, const std::string& help);
  // Refuses an empty one, which is usually a shell variable that was not set.
  void path(const std::string& names, std::string& value, const std::string& help);
  void choice(const std::string& names, std::string& value, const std::vector<std::string>& choices,
              const std::string& help);
  // Takes 0 or 1, as MXNet's flags do; alone it means 1.
  template <typename Bool>
  void on_off(const std::string& names, Bool& value, const std::string& help) {
    add_on_off(names, help, [&value](bool read) { value = read; });
  }
  // Takes no value.
  void toggle(const std::string& names, bool& value, const std::string& help);

  template <typename Number>
  void number(const std::string& names, Number& value, Bounds bounds, const std::string& help) {
    add_number(names, std::is_integral_v<Number>, bounds, help,
               [&value](double read) { value = static_cast<Number>(read); });
  }
  template <typename Number>
  void number(const std::string& names, std::optional<Number>& value, Bounds bounds,
              const std::string& help) {
    add_number(names, std::is_integral_v<Number>, bounds, help,
               [&value](double read) { value = static_cast<Number>(read); });
  }

  // Separated by commas.
  void numbers(const std::string& names, std::vector<double>& values, bool whole, Bounds bounds,
               const std::string& help);

  // --scheduler, --rank, --start-timeout and --secret-file, on top of what `config` holds.
  void member(MemberConfig& config);

  // --secret-file, whose text goes to `value`.
  void secret(std::string& value);

  // --no-encrypt, and --encrypt, which asks for the default. Giving both is an error.
  void encryption(bool& value);

  // Keeps every value of a repeated flag.
  void each(const std::string& names, std::vector<std::string>& values, const std::string& help);

  // Makes a flag that users know from elsewhere an error that says `advice`, with one dash or two,
  // and with underscores for dashes.
  void refuse(const std::string& name, const std::string& advice);
  void refuse_all(std::initializer_list<const char*> names, const std::string& advice) {
    for (const char* name : names) refuse(name, advice);
  }

  // The same, except with the value `harmless`, which asks for what happens anyway.
  void refuse_unless(const std::string& name, const std::string& harmless,
                     const std::string& advice);

  // The flags end at the first word that is none, and the rest goes to `command` unread.
  void command(std::vector<std::string>& command);

  // Returns false if it printed the help or the version. Throws UsageError.
  bool parse(std::vector<std::string> arguments);
  bool parse(int argc, char** argv) { return parse({argv + 1, argv + argc}); }

  // After `parse`: whether the arguments had this flag.
  bool given(const std::string& name) const;

 private:
  void add_on_off(const std::string& names, const std::string& help, std::function<void(bool)> set);
  void add_number(const std::string& names, bool whole, Bounds bounds, const std::string& help,
                  std::function<void(double)> set);

  struct State;
  std::unique_ptr<State> state_;
};

// Reads a number for `flag`. Throws UsageError if it is none, or out of bounds.
double parse_number(const std::string& flag, const std::string& text, bool whole, Bounds bounds);

// The words between commas, without the spaces around them. None for an empty text.
std::vector<std::string> split_list(const std::string& text);

}  // namespace paceline
