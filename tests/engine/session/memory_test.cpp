#include <random>

#include "core/error.h"
#include "engine/arena.h"
#include "engine/session/suite.h"

namespace octile::testing {
namespace {

/// Runs out of memory once, at its `failing_request`th allocation or compilation.
class FullDevice : public MockDevice {
 public:
  explicit FullDevice(int failing_request) : requests_left_(failing_request) {}

  std::shared_ptr<void> allocate(std::size_t bytes) override {
    request();
    return MockDevice::allocate(bytes);
  }
  std::unique_ptr<Executable> compile(const Program& program, KernelChoices& choices) override {
    request();
    return MockDevice::compile(program, choices);
  }

 private:
  void request() {
    if (--requests_left_ == 0) fail_machine("The GPU failed while allocating: out of memory.");
  }

  int requests_left_;
};

TEST(DeviceMemory, RunningOutAnywhereIsTheMachinesFaultAndTheSessionGoesOn) {
  Net net(Quantization::None);
  const std::string x = net.add("Atan", {net.layer(net.input("x", {1, 16, 4, 4}), 16, 16, 1)});
  const Model model = net.finish({net.layer(x, 16, 16, 1)});
  const TensorMap feed = random_feed(model);
  int request = 1;
  for (;; ++request) {
    Session session(model, {}, std::make_shared<FullDevice>(request), {});
    try {
      session.run(feed);
      break;
    } catch (const Error& error) {
      ASSERT_EQ(error.kind(), Error::Kind::Machine) << error.what();
      ASSERT_TRUE(contains(error.what(), "out of memory"));
    }
    expect_close(reference_outputs(model, feed), session.run(feed), 100);
  }
  EXPECT_EQ(request, 7) << "Each of the two segments asks to be compiled, and for its input and its output.";
}

TEST(Arena, EachBufferGetsTheLowestPlaceThatNoLiveOneOverlaps) {
  std::mt19937 generator(3);
  std::vector<Buffer> buffers(200);
  std::vector<std::vector<int>> touched(buffers.size() + 40);
  std::vector<std::size_t> last(buffers.size());
  for (std::size_t i = 0; i < buffers.size(); ++i) {
    buffers[i] = {Buffer::Kind::Scratch, static_cast<std::int64_t>(generator() % 3000)};
    last[i] = i + generator() % 40;
    for (const std::size_t time : {i, last[i], last[i]}) touched[time].push_back(static_cast<int>(i));
  }
  const ArenaPlan plan = plan_arena(buffers, touched);
  for (std::size_t i = 0; i < buffers.size(); ++i) {
    const auto is_free = [&](std::int64_t offset) {
      for (std::size_t j = 0; j < i; ++j) {
        const bool overlaps = offset < plan.offsets[j] + buffers[j].bytes + kBufferSlack &&
                              plan.offsets[j] < offset + buffers[i].bytes + kBufferSlack;
        if (last[j] >= i && overlaps) return false;
      }
      return true;
    };
    std::int64_t lowest = 0;
    while (!is_free(lowest)) lowest += kArenaAlignment;
    ASSERT_EQ(plan.offsets[i], lowest) << i;
    ASSERT_LE(lowest + buffers[i].bytes + kBufferSlack, plan.bytes);
  }
}

}  // namespace
}  // namespace octile::testing
