// Prints the core's clock in GHz. A 64-bit multiplication takes three cycles on every x86 core since 2017.

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <cstdio>

int main() {
  constexpr int kMultiplications = 100'000;
  double fastest = 0;
  std::uint64_t value = 3;
  for (int attempt = 0; attempt < 1000; ++attempt) {
    const auto start = std::chrono::steady_clock::now();
    for (int i = 0; i < kMultiplications; ++i) {
      value *= value;
      asm volatile("" : "+r"(value));
    }
    const std::chrono::duration<double, std::nano> time = std::chrono::steady_clock::now() - start;
    fastest = std::max(fastest, 3 * kMultiplications / time.count());
  }
  std::printf("%.2f\n", fastest);
}
