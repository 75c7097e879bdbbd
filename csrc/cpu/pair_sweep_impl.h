// The inner loop of the `difference` op. Only sweep_impl.h includes this.
#pragma once

#include "cpu/vectors.h"

namespace hx::cpu {
namespace {

// All arithmetic is in float64, which still keeps up with the memory that two tensors take.
template <class Isa, class A, class B>
struct PairSweeper {
  using Doubles = Vector<double, Isa::kBytes>;
  using Words = Vector<int64_t, Isa::kBytes>;

  static constexpr int kLanes = Isa::kBytes / sizeof(double);
  static constexpr int kLine = 64 / sizeof(float);

  template <class T>
  static HX_INLINE void prefetch(const T* from) {
    for (size_t line = 0; line < kLine * sizeof(T); line += 64) {
      __builtin_prefetch(reinterpret_cast<const char*>(from) + kPrefetchBytes + line);
    }
  }

  template <class T>
  static HX_INLINE Doubles widened(const T* from) {
    Doubles values;
    for (int lane = 0; lane < kLanes; ++lane) values[lane] = from[lane];
    return values;
  }

  static HX_INLINE Doubles magnitude(Doubles x) { return (Doubles)((Words)x & INT64_MAX); }

  struct Operand {
    Doubles shifted{}, squares{}, low{}, high{};

    HX_INLINE void cover(Doubles values) {
      low = smaller(values, low);
      high = larger(values, high);
    }

    HX_INLINE void write(OperandSums& to) const {
      to.shifted = reduced(shifted, Sum{});
      to.squares = reduced(squares, Sum{});
      to.largest = std::fabs(reduced(larger(-low, high), Largest{}));
    }
  };

  template <bool kCareful>
  static PairSums sweep(const A* from_a, const B* from_b, int count, PairSums sums) {
    // The square of any float32 is in range.
    constexpr bool kScaled = kCareful && std::is_same_v<std::common_type_t<A, B>, double>;
    Operand of_a, of_b, of_gap;
    Doubles products{};
    Words finite{}, mismatched{};
    for (int line = 0; line < count; line += kLine) {
      prefetch(from_a + line), prefetch(from_b + line);
#pragma GCC unroll 2
      for (int i = line; i < line + kLine; i += kLanes) {
        const Doubles a = widened(from_a + i), b = widened(from_b + i);
        Doubles x = a - sums.a.shift, y = b - sums.b.shift, gap = a - b;
        if constexpr (kCareful) {
          // Halved, no two finite values have an infinite sum, and none is the stand-in for NaN.
          using Limits = std::numeric_limits<double>;
          constexpr double kInfinity = Limits::infinity(), kForNan = Limits::max();
          const Doubles half_a = a * 0.5, half_b = b * 0.5;
          const auto kept = magnitude(half_a) + magnitude(half_b) < kInfinity;
          const auto differ = (a == a ? half_a : kForNan) != (b == b ? half_b : kForNan);
          count_where(kept, finite);
          mismatched = kept ? mismatched : differ ? mismatched + 1 : mismatched;
          if constexpr (kScaled) {
            of_a.cover(kept ? a : 0), of_b.cover(kept ? b : 0);
            x = a * sums.a.scale - sums.a.shift, y = b * sums.b.scale - sums.b.shift;
          }
          x = kept ? x : 0, y = kept ? y : 0, gap = kept ? gap : 0;
        }
        of_gap.cover(gap);
        if constexpr (kScaled) gap *= sums.gap.scale;
        of_a.shifted += x, of_a.squares += x * x;
        of_b.shifted += y, of_b.squares += y * y;
        of_gap.squares += gap * gap;
        products += x * y;
      }
    }
    of_a.write(sums.a), of_b.write(sums.b), of_gap.write(sums.gap);
    sums.products = reduced(products, Sum{});
    sums.finite = kCareful ? reduced(finite, Sum{}) : count;
    sums.mismatched = reduced(mismatched, Sum{});
    return sums;
  }
};

template <class Isa, class A, class B>
constexpr PairSweeps<A, B> kPairSweeps{PairSweeper<Isa, A, B>::template sweep<false>,
                                       PairSweeper<Isa, A, B>::template sweep<true>};

}  // namespace
}  // namespace hx::cpu
