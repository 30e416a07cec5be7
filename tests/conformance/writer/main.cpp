// write_random_graphs FOLDER COUNT: writes float-N.onnx and quantized-N.onnx, for the tests that are in Python.

#include <cstdlib>
#include <iostream>

#include "conformance/random_graph.h"
#include "core/error.h"
#include "core/text.h"
#include "graph/onnx_io.h"

int main(int argc, char** argv) try {
  using octile::testing::Numbers;
  const std::int64_t count = argc == 3 ? octile::parse_integer(argv[2]).value_or(0) : 0;
  for (std::uint32_t seed = 1; seed <= count; ++seed) {
    for (const auto& [numbers, name] : {std::pair{Numbers::Float, "float"}, {Numbers::Quantized, "quantized"}})
      octile::save_model(random_graph(seed, numbers), octile::formatted("{}/{}-{}.onnx", argv[1], name, seed));
  }
  return count > 0 ? EXIT_SUCCESS : EXIT_FAILURE;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return EXIT_FAILURE;
}
