#include "worker/device/cuda/kernels/fold.h"

#include <numeric>

#include "common/base/random.h"
#include "tests/support/catch.h"
#include "worker/device/cuda/kernels/convolution.h"

namespace paceline::cuda {
namespace {

using Values = std::vector<float>;

// Small whole numbers, whose sums are exact in any order.
Values whole_numbers(Random& random, std::size_t count) {
  Values values(count);
  for (float& value : values) value = static_cast<float>(random.below(9)) - 4;
  return values;
}

Values fold(const kernels::Folding& folding, const Values& plain) {
  Values folded(plain.size() / folding.plain.size() * folding.folded.size(), NAN);
  const kernels::Fold kernel{{}, folding, plain.data(), folded.data()};
  for (Index i = 0; i < folded.size() / 4; ++i) kernel.run<float, 4>(i);
  return folded;
}

Values unfold(const kernels::Folding& folding, const Values& folded) {
  Values plain(folded.size() / folding.folded.size() * folding.plain.size(), NAN);
  const kernels::Unfold kernel{{}, folding, folded.data(), plain.data()};
  for (Index i = 0; i < plain.size(); ++i) kernel.run<float>(i);
  return plain;
}

Values by_definition(const ConvolutionProblem& problem, const ConvolutionArrays& arrays) {
  Values result(problem.elements(problem.direction));
  std::vector<Index> elements(result.size());
  std::iota(elements.begin(), elements.end(), 0);
  const kernels::ConvolutionReference kernel{.form = problem.form,
                                             .direction = problem.direction,
                                             .arrays = arrays,
                                             .elements = elements.data(),
                                             .terms = static_cast<Index>(problem.terms()),
                                             .sums = result.data()};
  for (const Index i : elements) kernel.run<float>(i);
  return result;
}

TEST_CASE("a folded convolution equals the plain one in every direction") {
  constexpr int kSamples = 2;
  Random random(1);
  const auto from = [&](int least, int most) {
    return least + static_cast<int>(random.below(most - least + 1));
  };
  int compared = 0;
  for (int round = 0; round < 60; ++round) {
    const int size = from(1, 11);
    const Convolution operation{from(1, 3), {size, from(2, 5), from(0, size / 2)}};
    const ImageShape shape{from(1, 4), from(size, 17), from(size, 17)};
    const ConvolutionForm plain{DType::kFloat32, shape, output_shape(operation, shape),
                                operation.window};
    const Values input = whole_numbers(random, kSamples * shape.size());
    const Values weights = whole_numbers(random, plain.weight_rows() * shape.channels);
    const Values output = whole_numbers(random, kSamples * plain.output.size());
    const auto expected = [&](Direction direction) {
      return by_definition({plain, direction, kSamples},
                           {input.data(), weights.data(), output.data()});
    };
    for (const ConvolutionForm& form : forms_for(operation, shape, DType::kBFloat16)) {
      if (!form.folded) continue;
      CAPTURE(round, form.input.channels);
      const Window& window = operation.window;
      const kernels::Folding images{shape, form.input, window.stride, window.padding};
      const kernels::Folding filters{plain.filter(), form.filter(), window.stride};
      const Values folded_input = fold(images, input);
      const Values folded_weights = fold(filters, weights);
      const auto got = [&](Direction direction) {
        return by_definition({form, direction, kSamples},
                             {folded_input.data(), folded_weights.data(), output.data()});
      };
      CHECK(got(Direction::kOutput) == expected(Direction::kOutput));
      CHECK(unfold(images, got(Direction::kInput)) == expected(Direction::kInput));
      CHECK(unfold(filters, got(Direction::kWeights)) == expected(Direction::kWeights));
      ++compared;
    }
  }
  CHECK(compared > 60);
}

}  // namespace
}  // namespace paceline::cuda
