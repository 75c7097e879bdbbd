#include "cpu/scanner.h"

namespace hx::cpu {

Moments careful_moments(double* values, int count, ThreadHistogram& counts) {
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  Moments moments{};
  int finite = 0;
  for (int i = 0; i < count; ++i) {
    const double value = values[i];
    moments.posinf += value == kInfinity;
    moments.neginf += value == -kInfinity;
    values[finite] = value;
    finite += std::isfinite(value);
  }
  moments.finite = finite;
  moments.nan = count - finite - moments.posinf - moments.neginf;
  if (finite == 0) return moments;

  double min = values[0], max = values[0], l1 = 0;
  for (int i = 0; i < finite; ++i) {
    min = lesser(min, values[i]);
    max = greater(max, values[i]);
    l1 += std::fabs(values[i]);
    moments.zeros += values[i] == 0;
    counts.add(values[i]);
  }
  counts.note_range(finite, min, max);
  moments.l1 = l1;
  moments.min = moments.mean = min;
  moments.max = max;
  if (min == max) return moments;

  // A power of two brings the largest magnitude near 1, exactly.
  const double scale = std::ldexp(1.0, -clamped(std::ilogb(greater(-min, max)), -1000, 1000));
  const double first = values[0] * scale;
  double offset = 0, squares = 0;
  for (int i = 0; i < finite; ++i) offset += values[i] * scale - first;
  offset /= finite;
  for (int i = 0; i < finite; ++i) {
    const double gap = values[i] * scale - first - offset;
    squares += gap * gap;
  }
  moments.mean = (first + offset) / scale;
  moments.spread = std::sqrt(squares / finite) / scale;
  return moments;
}

}  // namespace hx::cpu
