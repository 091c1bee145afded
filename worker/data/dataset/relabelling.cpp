#include "worker/data/dataset/relabelling.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <unordered_map>

#include "common/base/error.h"
#include "common/base/units.h"
#include "worker/data/dataset/class_names.h"
#include "worker/data/dataset/image_files/listed_folders.h"
#include "worker/data/dataset/relabelled_dataset.h"
#include "worker/data/formats/text_file.h"

namespace paceline {
namespace {

constexpr std::int32_t kUnknown = -1;

// By the data's own label: the new one, or kUnknown.
using LabelMap = std::vector<std::int32_t>;

LabelMap unchanged_labels(std::size_t classes) {
  LabelMap map(classes);
  std::iota(map.begin(), map.end(), 0);
  return map;
}

// The labels that have samples and no match.
std::vector<int> unmatched_labels(const Dataset& data, const LabelMap& map) {
  const std::vector<bool> used = labels_in_use(data);
  std::vector<int> labels;
  for (int label = 0; label < data.classes(); ++label) {
    if (used[label] && map[label] == kUnknown) labels.push_back(label);
  }
  return labels;
}

std::unique_ptr<Dataset> renumber(std::unique_ptr<Dataset> data, const LabelMap& map,
                                  std::vector<std::string> names, std::string warning = {}) {
  DatasetInfo info = data->info();
  info.class_names = std::move(names);
  if (!warning.empty()) info.warnings.push_back(std::move(warning));
  std::vector<std::int32_t> labels(data->size());
  for (std::uint64_t sample = 0; sample < data->size(); ++sample) {
    labels[sample] = map[data->label(sample)];
  }
  return with_labels(std::move(data), std::move(labels), std::move(info));
}

// `names` are those of the side that has any. Nothing can prove the order, so it is stated.
std::unique_ptr<Dataset> match_by_place(std::unique_ptr<Dataset> data, const DataSource& source,
                                        const std::vector<std::string>& names) {
  const LabelMap same = unchanged_labels(data->classes());
  std::string warning = fmt::format(
      "the classes of {} are matched by their order: 0 is '{}', and {} is '{}'. --class-names "
      "gives another.",
      source.path, names.front(), names.size() - 1, names.back());
  std::vector<std::string> own_names = data->info().class_names;
  return renumber(std::move(data), same, std::move(own_names), std::move(warning));
}

// Whether it is the same to sort them as numbers and as text, as im2rec and torchvision do.
bool have_one_order(const std::vector<std::string>& names, const std::vector<int>& numbers) {
  return std::ranges::is_sorted(names) && std::ranges::is_sorted(numbers);
}

// `names` are those of the side that has any, and spell `numbers`.
std::unique_ptr<Dataset> match_by_value(std::unique_ptr<Dataset> data, const DataSource& source,
                                        const LabelMap& map, const std::vector<std::string>& names,
                                        const std::vector<int>& numbers) {
  if (have_one_order(names, numbers)) return renumber(std::move(data), map, {});
  return renumber(std::move(data), map, {},
                  fmt::format("the classes of {} are matched by their numbers. If the labels came "
                              "from sorted folders (0, 1, 10, ...), as in im2rec or torchvision, "
                              "give that order with --class-names.",
                              source.path));
}

// For each of `wanted`, its place among `numbers`.
LabelMap places_among(const std::vector<int>& numbers, LabelMap wanted) {
  std::unordered_map<int, std::int32_t> places;
  for (const int number : numbers) places.emplace(number, places.size());
  for (std::int32_t& number : wanted) {
    const auto found = places.find(number);
    number = found == places.end() ? kUnknown : found->second;
  }
  return wanted;
}

const char* advice_on_other_classes(const DataSource& source) {
  return source.split == Split::kTraining && !source.names_from_user
             ? " To train the model for other classes, pass --new-classifier."
             : "";
}

std::unique_ptr<Dataset> fit_numbers_to_names(std::unique_ptr<Dataset> data,
                                              const DataSource& source) {
  const std::vector<std::string>& names = source.class_names;
  const int classes = data->classes();
  const bool fits_places = classes <= std::ssize(names);
  if (fits_places && source.names_from_user) return data;

  const std::optional<std::vector<int>> numbers = class_numbers(names);
  if (numbers) {
    const LabelMap by_value = places_among(*numbers, unchanged_labels(classes));
    const std::vector<int> unknown = unmatched_labels(*data, by_value);
    if (unknown.empty()) return match_by_value(std::move(data), source, by_value, names, *numbers);
    if (classes != std::ssize(names) || !have_one_order(names, *numbers)) {
      fail(
          "{} has label {}, and the classes are called '{}' to '{}', with no such number.\n"
          "--label-offset adds to its labels, and --class-names tells which class each is.{}",
          source.path, unknown.front(), names.front(), names.back(),
          advice_on_other_classes(source));
    }
  }
  if (!fits_places) {
    fail(
        "{} has labels up to {}, and there are names for {}.\nIf its labels start at 1, pass "
        "--label-offset -1. Otherwise list all classes in a file for --class-names.{}",
        source.path, classes - 1, format_count(names.size(), "class"),
        advice_on_other_classes(source));
  }
  // Data that lacks a class and was numbered on its own has no gap where that class would be.
  const std::vector<bool> used = labels_in_use(*data);
  if (classes < std::ssize(names) && std::ranges::find(used, false) == used.end()) {
    fail(
        "{} has {} without names, and the model has {}, so it is unknown which they are.\nIf it is "
        "numbered as the model is, list the model's classes in a file for --class-names.{}",
        source.path, format_count(classes, "class"), names.size(), advice_on_other_classes(source));
  }
  return match_by_place(std::move(data), source, names);
}

// For names that are numbers: those, under the offset, where they lie below `classes`.
LabelMap values_below(std::vector<int> numbers, int classes, const DataSource& source) {
  for (int& number : numbers) {
    number += source.label_offset;
    if (number < 0 || number >= classes) number = kUnknown;
  }
  return numbers;
}

// `classes` is the model's count.
std::unique_ptr<Dataset> fit_names_to_numbers(std::unique_ptr<Dataset> data,
                                              const DataSource& source, int classes) {
  const std::vector<std::string> names = data->info().class_names;
  if (const std::optional<std::vector<int>> numbers = class_numbers(names)) {
    const LabelMap by_value = values_below(*numbers, classes, source);
    const std::vector<int> unknown = unmatched_labels(*data, by_value);
    if (unknown.empty()) return match_by_value(std::move(data), source, by_value, names, *numbers);
    if (classes != std::ssize(names) || !have_one_order(names, *numbers)) {
      fail(
          "{} has the class '{}', and the model's are numbered from 0 to {}.\nList its names in "
          "the model's order, in a file for --class-names.{}",
          source.path, names[unknown.front()], classes - 1, advice_on_other_classes(source));
    }
    return match_by_place(renumber(std::move(data), unchanged_labels(classes), {}), source, names);
  }
  // Training teaches the model whatever order the data has.
  if (source.split == Split::kTraining) return data;
  if (classes != std::ssize(names)) {
    fail(
        "{} has {} and the model has {}, with no names to match them by.\nList the model's classes "
        "in their order, in a file for --class-names.",
        source.path, format_count(names.size(), "class"), classes);
  }
  return match_by_place(std::move(data), source, names);
}

LabelMap match_names(const std::vector<std::string>& names,
                     const std::vector<std::string>& wanted) {
  const auto loose = [](const std::string& name) {
    const std::optional<std::vector<int>> number = class_numbers({name});
    return number ? std::to_string(number->front()) : folded_name(name);
  };
  std::unordered_map<std::string_view, std::int32_t> exact;
  std::unordered_map<std::string, std::int32_t> alike;
  for (std::int32_t label = 0; label < std::ssize(wanted); ++label) {
    exact.emplace(wanted[label], label);
    const auto [entry, is_new] = alike.emplace(loose(wanted[label]), label);
    if (!is_new) entry->second = kUnknown;
  }
  std::unordered_map<std::string, int> spellings;
  for (const std::string& name : names) ++spellings[loose(name)];
  LabelMap map;
  for (const std::string& name : names) {
    const auto same = exact.find(name);
    const auto similar = spellings[loose(name)] == 1 ? alike.find(loose(name)) : alike.end();
    map.push_back(same != exact.end()      ? same->second
                  : similar != alike.end() ? similar->second
                                           : kUnknown);
  }
  return map;
}

std::unique_ptr<Dataset> fit_names_to_names(std::unique_ptr<Dataset> data,
                                            const DataSource& source) {
  const std::vector<std::string>& names = data->info().class_names;
  const std::vector<std::string>& wanted = source.class_names;
  const LabelMap map = match_names(names, wanted);
  const std::vector<int> unknown = unmatched_labels(*data, map);
  if (unknown.empty()) return renumber(std::move(data), map, wanted);

  const bool none_match = std::ranges::count(map, kUnknown) == std::ssize(map);
  if (none_match && class_numbers(names) && !class_numbers(wanted)) {
    return fit_numbers_to_names(
        fit_names_to_numbers(std::move(data), source, static_cast<int>(wanted.size())), source);
  }
  if (none_match) {
    fail("no class of {} is one of the model's: it has names like '{}', and the model like '{}'.{}",
         source.path, names[unknown.front()], wanted.front(), advice_on_other_classes(source));
  }
  fail(
      "{} has images in {} that {} lacks, such as '{}'.\nCorrect the name, {}or take those images "
      "out of the data.{}",
      source.path, format_count(unknown.size(), "class"),
      source.names_from_user ? "--class-names" : "the model", names[unknown.front()],
      source.names_from_user             ? "add it to that file, "
      : source.split == Split::kTraining ? ""
                                         : "train with a --class-names that has it, ",
      advice_on_other_classes(source));
}

// The classes of one side that have a name, or else a folder in a list.
struct NamedLabels {
  NamedLabels(const std::vector<std::string>& own_names,
              const std::vector<std::filesystem::path>& sources, int offset)
      : names(own_names), labels(unchanged_labels(own_names.size())) {
    if (!names.empty()) return;
    for (const auto& [label, folder] : folders_of_labels(sources)) {
      const std::int64_t shifted = std::int64_t{label} + offset;
      if (shifted < 0 || shifted >= kLabelLimit) continue;
      names.push_back(folder);
      labels.push_back(static_cast<std::int32_t>(shifted));
    }
  }

  std::vector<std::string> names;
  LabelMap labels;
};

// Where a side has only numbers. Nothing if its list does not tell what they stand for.
std::optional<LabelMap> match_by_folders(const Dataset& data, const DataSource& source) {
  if (source.class_names.empty() && source.numbered_sources.empty()) return std::nullopt;
  const NamedLabels own(data.info().class_names, data.info().sources, source.label_offset);
  if (own.names.empty()) return std::nullopt;
  const NamedLabels wanted(source.class_names, source.numbered_sources, source.label_offset);
  const LabelMap places = match_names(own.names, wanted.names);
  if (std::ranges::count(places, kUnknown) == std::ssize(places)) return std::nullopt;
  LabelMap map(data.classes(), kUnknown);
  for (std::size_t i = 0; i < places.size(); ++i) {
    if (places[i] == kUnknown || own.labels[i] >= data.classes()) continue;
    map[own.labels[i]] = wanted.labels[places[i]];
  }
  const std::vector<int> unknown = unmatched_labels(data, map);
  if (unknown.empty()) return map;
  const auto lacking = std::ranges::find(own.labels, unknown.front());
  const bool both_numbered = data.info().class_names.empty() && source.class_names.empty();
  if (lacking == own.labels.end() || both_numbered || source.names_from_user) return std::nullopt;
  fail(
      "{} has images in the folder '{}', and the model has no such class.\nCorrect the name, or "
      "list the classes in their order, in a file for --class-names.{}",
      source.path, own.names[lacking - own.labels.begin()], advice_on_other_classes(source));
}

bool changes_a_label(const LabelMap& map) {
  std::int32_t label = 0;
  return std::ranges::any_of(map, [&](std::int32_t to) { return to != label++ && to != kUnknown; });
}

}  // namespace

std::unique_ptr<Dataset> relabel(std::unique_ptr<Dataset> data, const DataSource& source) {
  const bool named = !data->info().class_names.empty();
  if (named && !source.class_names.empty()) {
    if (data->info().class_names == source.class_names) return data;
    return fit_names_to_names(std::move(data), source);
  }
  if (!named && source.label_offset != 0) data = shift_labels(std::move(data), source);
  if (const std::optional<LabelMap> map = match_by_folders(*data, source)) {
    std::string warning;
    if (!named && changes_a_label(*map)) {
      warning = fmt::format(
          "the list of {} numbers its class folders differently from the model, so they are "
          "matched by name.",
          source.path);
    }
    return renumber(std::move(data), *map, {}, std::move(warning));
  }
  if (!source.class_names.empty()) return fit_numbers_to_names(std::move(data), source);
  if (!named || source.numbered_classes == 0) return data;
  return fit_names_to_numbers(std::move(data), source, source.numbered_classes);
}

}  // namespace paceline
