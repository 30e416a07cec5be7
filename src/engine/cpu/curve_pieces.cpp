#include "engine/cpu/curve_pieces.h"

#include <array>
#include <cmath>
#include <numbers>

namespace octile::cpu {
namespace {

constexpr int kTerms = CurvePieces::kTerms;
using Terms = std::array<double, kTerms>;

/// The share of -distance that the activation lets through.
double gate_of(const Activation& activation, double distance) {
  if (activation.kind == Activation::Kind::Gelu) return std::erfc(distance / std::numbers::sqrt2) / 2;
  return 1 / (1 + std::exp(distance * (activation.alpha + activation.beta * distance * distance)));
}

/// The polynomial through `function` at Chebyshev's nodes, from its constant term on.
Terms interpolate(const auto& function, double low, double high) {
  Terms nodes{};
  Terms terms{};
  for (int i = 0; i < kTerms; ++i) {
    nodes[i] = std::lerp(low, high, (1 - std::cos(std::numbers::pi * (i + 0.5) / kTerms)) / 2);
    terms[i] = function(nodes[i]);
  }
  // Newton's divided differences, and then his form multiplied out.
  for (int order = 1; order < kTerms; ++order) {
    for (int i = kTerms - 1; i >= order; --i) terms[i] = (terms[i] - terms[i - 1]) / (nodes[i] - nodes[i - order]);
  }
  for (int node = kTerms - 2; node >= 0; --node) {
    for (int i = node; i < kTerms - 1; ++i) terms[i] -= nodes[node] * terms[i + 1];
  }
  return terms;
}

}  // namespace

bool has_pieces(const Activation& activation) {
  const auto is_usual = [](float factor) { return factor >= 0x1p-10F && factor <= 0x1p10F; };
  return activation.kind == Activation::Kind::Gelu ||
         (activation.kind == Activation::Kind::Silu && is_usual(activation.alpha) &&
          (activation.beta == 0 || is_usual(activation.beta)));
}

CurvePieces fit_pieces(const Activation& activation) {
  constexpr double kShutGate = 0x1p-24;
  double reach = 0x1p-7;
  while (gate_of(activation, reach) > kShutGate) reach *= 1.05;
  const double stretch = 29.99 / reach;  // Short of 32, where a seventeenth piece would start.
  const auto start = [&](int piece) { return (std::ldexp(2 + piece % 4 / 2.0, piece / 4) - 2) / stretch; };
  CurvePieces pieces{static_cast<float>(reach), static_cast<float>(stretch)};
  for (int piece = 0; piece < kMaxLanes; ++piece) {
    const Terms terms =
        interpolate([&](double x) { return -x * gate_of(activation, x); }, start(piece), start(piece + 1));
    for (int i = 0; i < kTerms; ++i) pieces.terms[i][piece] = static_cast<float>(terms[i]);
  }
  return pieces;
}

}  // namespace octile::cpu
