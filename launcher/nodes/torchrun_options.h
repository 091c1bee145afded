#pragma once

// How torchrun's options are spelled, and where their values come from.

#include <map>
#include <span>
#include <string>

#include "common/program/command_line.h"
#include "launcher/hosts/launch_config.h"

namespace paceline {

// torchrun also takes underscores, and any beginning of a name that only one option has.
std::string spell_out(const std::string& word);

// The options among `words` that concern the whole job, with their values as written.
Variables job_options_in(std::span<const std::string> words);

// The values of torchrun's options, from the command line or else from their PET_* variables.
class TorchrunValues {
 public:
  // Adds the options to `flags`, whose parsing fills them in.
  explicit TorchrunValues(CommandLine& flags);

  bool on(const char* option) const { return toggles_.at(option); }
  std::string text(const char* option, const std::string& otherwise = "") const;
  // Throws UsageError.
  int number(const char* option, Bounds bounds, int otherwise) const;
  // The option's name, or the variable's if the value came from there.
  std::string source(const char* option) const;

 private:
  std::map<std::string, std::string> texts_;
  std::map<std::string, bool> toggles_;
};

}  // namespace paceline
