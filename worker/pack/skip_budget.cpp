#include "worker/pack/skip_budget.h"

#include <algorithm>

#include "common/base/error.h"
#include "common/base/units.h"

namespace paceline {

SkipBudget::SkipBudget(const Dataset& data, const std::vector<std::string>& class_names,
                       std::optional<std::uint64_t> limit)
    : class_names_(&class_names), limit_(limit.value_or(0)) {
  if (limit) return;
  std::uint64_t images = data.size();
  for (const DamagedSample& damage : data.info().damaged) images += damage.samples;
  limit_ = std::min(default_max_bad_samples(images), std::max<std::uint64_t>(3, images / 20));
  classes_.resize(data.classes());
  for (std::uint64_t sample = 0; sample < data.size(); ++sample) {
    ++classes_[data.label(sample)].images;
  }
}

void SkipBudget::spend(std::uint64_t images, std::optional<int> label) {
  constexpr const char* kAdvice =
      "`paceline pack --check SOURCE` names all such images. Mend them, or allow for them with "
      "--max-bad-samples.";
  spent_ += images;
  if (spent_ > limit_) {
    fail("more than {} cannot be used, so nothing was written.\n{}", format_count(limit_, "image"),
         kAdvice);
  }
  if (!label || classes_.empty()) return;
  Class& of = classes_[*label];
  of.lost += images;
  if (2 * of.lost <= of.images) return;
  fail("most images of class {} cannot be used, so nothing was written.\n{}",
       class_names_->empty() ? std::to_string(*label) : "'" + (*class_names_)[*label] + "'",
       kAdvice);
}

}  // namespace paceline
