// The GPU's histograms must equal the host's.

#include <gtest/gtest.h>

#include <limits>

#include "engine/devices.h"
#include "support/fixtures.h"

namespace octile::testing {
namespace {

Tensor awkward_values(const Shape& shape, std::uint32_t seed) {
  constexpr float kInfinity = std::numeric_limits<float>::infinity();
  const std::vector<float> special{
      0.0F, -0.0F, 6.0F, 1e-42F, kInfinity, -kInfinity, std::numeric_limits<float>::quiet_NaN()};
  Tensor tensor = random_tensor(DataType::Float32, shape, seed, -9, 9);
  for (std::int64_t i = 0; i < tensor.size(); i += 3) tensor.values<float>()[i] = special[i % special.size()];
  return tensor;
}

TEST(CudaHistogram, EqualsTheHosts) {
  std::unique_ptr<Backend> backend;
  const std::string failure = error_of([&] { backend = open_backend({.device = "cuda"}); });
  if (!backend) GTEST_SKIP() << failure;

  const std::vector<std::pair<std::vector<Shape>, int>> cases{{{{2, 5, 33, 47}, {1, 5, 3, 1}}, 1},
                                                              {{{3, 7, 40}, {0, 7, 40}}, 2},
                                                              {{{100003}, {}}, -1},
                                                              {{{2, 4, 9}, {2, 6, 9}}, 1}};
  for (const auto& [shapes, axis] : cases) {
    Histogram expected;
    const std::unique_ptr<DeviceHistogram> gathered = backend->make_histogram();
    for (std::uint32_t seed = 0; const Shape& shape : shapes) {
      const Tensor values = awkward_values(shape, ++seed);
      const std::shared_ptr<void> on_device = backend->allocate(values.byte_size());
      backend->upload(on_device.get(), values.data(), values.byte_size());
      gathered->add(on_device.get(), shape, axis);
      add_to_histogram(expected, values, axis);
    }
    const Histogram actual = gathered->result();
    EXPECT_TRUE(actual.pages == expected.pages);
    EXPECT_EQ(actual.zeros, expected.zeros);
    EXPECT_EQ(actual.non_finite, expected.non_finite);
    EXPECT_EQ(actual.min, expected.min);
    EXPECT_EQ(actual.max, expected.max);
    EXPECT_EQ(actual.channel_min, expected.channel_min);
    EXPECT_EQ(actual.channel_max, expected.channel_max);
  }
}

}  // namespace
}  // namespace octile::testing
