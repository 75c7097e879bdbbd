// The sweeps, written once in compiler vector types. Each isa_*.cpp includes this with its own
// target switched on, after cpu/sweep.h: shared inline functions must stay baseline code, since
// the linker may pick any file's copy of them.
#pragma once

#include "cpu/pair_sweep_impl.h"
#include "cpu/vectors.h"

namespace hx::cpu {
namespace {

// For any processor.
struct PortableIsa {
  static constexpr int kBytes = 16;

  static HX_INLINE bool is_zero(Vector<int64_t, kBytes> bits) { return !(bits[0] | bits[1]); }

  static HX_INLINE Vector<float, kBytes> widen(const Float16* from) {
    using Words = Vector<uint32_t, kBytes>;
    using Floats = Vector<float, kBytes>;
    const Words half = __builtin_convertvector(load<Vector<uint16_t, kBytes / 2>>(from), Words);
    const Words magnitude = (half & 0x7fff) << 13;
    const Words exponent = magnitude >> 23;
    const Words normal = magnitude + (112 << 23);
    const Words subnormal = (Words)((Floats)(normal + (1 << 23)) - 0x1p-14f);
    const Words special = magnitude | kFloatInfinity;
    return (Floats)((exponent == 0    ? subnormal
                     : exponent == 31 ? special
                                      : normal) |
                    (half >> 15 << 31));
  }
};

// Each does more than the one before it. See SweepSettings.
enum class Mode { kPlain, kScaled, kFiltered };

template <class Isa, class T>
struct Sweeper {
  using Real = RealFor<T>;
  using Word = typename Strip<Real>::Word;
  using Reals = Vector<Real, Isa::kBytes>;
  using Words = Vector<Word, Isa::kBytes>;
  using SignedWords = Vector<std::make_signed_t<Word>, Isa::kBytes>;
  using Halves = Vector<uint16_t, Isa::kBytes>;
  using SignedHalves = Vector<int16_t, Isa::kBytes>;

  static constexpr int kLanes = Isa::kBytes / sizeof(Real);
  static constexpr int kHalfLanes = Isa::kBytes / 2;
  static constexpr int kGroup = 4 * kLanes;
  // Sums are folded after this many additions, which bounds their rounding error.
  static constexpr int kFoldEvery = 16 * kGroup;

  struct Group {
    Reals a, b, c, d;
  };

  // The order of elements within a group does not matter.
  static HX_INLINE Group load_group(const T* from) {
    if constexpr (std::is_same_v<T, BFloat16>) {
      const Words first = load<Words>(from), second = load<Words>(from + kHalfLanes);
      return {(Reals)(first << 16), (Reals)(first & 0xffff0000), (Reals)(second << 16),
              (Reals)(second & 0xffff0000)};
    } else if constexpr (std::is_same_v<T, Float16>) {
      return {Isa::widen(from), Isa::widen(from + kLanes), Isa::widen(from + 2 * kLanes),
              Isa::widen(from + 3 * kLanes)};
    } else {
      return {load<Reals>(from), load<Reals>(from + kLanes), load<Reals>(from + 2 * kLanes),
              load<Reals>(from + 3 * kLanes)};
    }
  }

  static HX_INLINE Reals magnitude(Reals x) { return (Reals)((Words)x & (~Word{0} >> 1)); }

  // The top 16 bits of a double's float32 form, as key_of(double) has them.
  template <Mode kMode>
  static HX_INLINE Words narrowed(Reals x) {
    Reals size = larger(magnitude(x), Reals{} + 0x1p-127);
    if constexpr (kMode != Mode::kPlain) size = smaller(size, Reals{} + 0x1.ffp128);
    return (((Words)size >> 45) - ((1023 - 127) << 7)) | ((Words)x >> 63 << 15);
  }

  static HX_INLINE Halves top_halves(Reals a, Reals b) {
    return (Halves)((Words)a >> 16 | ((Words)b & 0xffff0000));
  }

  struct KeyMaker {
    Halves floor{}, table{}, common_key{}, common{};

    HX_INLINE explicit KeyMaker(int key) {
      for (int lane = 0; lane < kHalfLanes; ++lane) {
        floor[lane] = lane << (kKeyShift - 16);
        table[lane] = lane % kTables * kTableStride;
        common_key[lane] = key;
      }
    }

    // Zeros would pile onto one counter. All keys with a zero exponent mean the centre bin, so each
    // lane raises its zeros to a key of its own: +0 by the unsigned maximum, -0 by the signed one.
    template <Mode kMode>
    HX_INLINE void write(Halves top, uint16_t* to) {
      if constexpr (kMode != Mode::kPlain) {
        const auto is_common = top >> (kKeyShift - 16) == common_key;
        count_where(is_common, common);
        top = is_common ? 0 : top;
      }
      top = larger(top, floor);
      top = (Halves)larger((SignedHalves)top, (SignedHalves)(floor | 0x8000));
      store((top >> (kKeyShift - 16)) + table, to);
    }

    HX_INLINE void write_zeros(uint16_t* to) {
      for (int i = 0; i < kGroup; i += kHalfLanes) write<Mode::kPlain>(Halves{}, to + i);
    }

    // `x` is as it was loaded from `from`, unless it is filtered.
    template <Mode kMode>
    HX_INLINE void write(const T* from, const Group& x, uint16_t* to) {
      if constexpr (std::is_same_v<T, double>) {
        const Words top = narrowed<kMode>(x.a) | narrowed<kMode>(x.b) << 16 |
                          narrowed<kMode>(x.c) << 32 | narrowed<kMode>(x.d) << 48;
        write<kMode>((Halves)top, to);
      } else if constexpr (std::is_same_v<T, BFloat16> && kMode != Mode::kFiltered) {
        write<kMode>(load<Halves>(from), to);
        write<kMode>(load<Halves>(from + kHalfLanes), to + kHalfLanes);
      } else {
        write<kMode>(top_halves(x.a, x.b), to);
        write<kMode>(top_halves(x.c, x.d), to + kHalfLanes);
      }
    }
  };

  static HX_INLINE void count_group_keys(const uint16_t* keys, uint32_t* tables) {
#pragma GCC unroll 32
    for (int i = 0; i < kGroup; i += 2) {
      const uint32_t pair = load<uint32_t>(keys + i);
      ++tables[pair & 0xffff];
      ++tables[pair >> 16];
    }
  }

  // The elements' own bits, so that 16-bit types are classified twice as many at a time.
  using Bit = std::conditional_t<sizeof(T) == 2, uint16_t, Word>;
  using Bits = Vector<Bit, Isa::kBytes>;

  static HX_INLINE void count_zeros(const T* from, Bits& zeros) {
#pragma GCC unroll 4
    for (int i = 0; i < kGroup; i += Isa::kBytes / sizeof(T)) {
      count_where((load<Bits>(from + i) & (std::numeric_limits<Bit>::max() >> 1)) == 0, zeros);
    }
  }

  static constexpr Real kInfinity = std::numeric_limits<Real>::infinity();

  static HX_INLINE bool is_zero(Words bits) {
    return Isa::is_zero((Vector<int64_t, Isa::kBytes>)bits);
  }

  static HX_INLINE bool is_all_neginf(const Group& x) {
    const Words neginf = (Words)(Reals{} - kInfinity);
    return is_zero((Words)x.a ^ neginf) &&
           is_zero(((Words)x.b ^ neginf) | ((Words)x.c ^ neginf) | ((Words)x.d ^ neginf));
  }

  // Counts what is not finite, keeps it from the extremes, and makes it 0 in a value and its gap.
  struct Filter {
    Words nonfinite{}, posinf{}, nan{};

    template <bool kOnlyNeginf>
    HX_INLINE void apply(Reals& x, Reals& gap, Reals& low, Reals& high) {
      if constexpr (!kOnlyNeginf) {
        count_where(x == kInfinity, posinf);
        count_where(x != x, nan);
        x = x < kInfinity ? x : -kInfinity;
      }
      const auto out = x == -kInfinity;
      count_where(out, nonfinite);
      low = smaller(x * 0 + x, low);  // That makes -inf NaN, which it passes over.
      high = larger(x, high);
      x = out ? 0 : x;
      gap = out ? 0 : gap;
    }

    template <bool kOnlyNeginf>
    HX_INLINE void apply(Group& x, Group& gap, Reals& low, Reals& high) {
      apply<kOnlyNeginf>(x.a, gap.a, low, high), apply<kOnlyNeginf>(x.b, gap.b, low, high);
      apply<kOnlyNeginf>(x.c, gap.c, low, high), apply<kOnlyNeginf>(x.d, gap.d, low, high);
    }
  };

  // No more than a block's elements, which fit any lane.
  template <class V>
  static HX_INLINE int64_t total(V counts) {
    return reduced(counts, Sum{});
  }

  static HX_INLINE double total_in_double(Reals sums) {
    if constexpr (std::is_same_v<Real, double>) {
      return reduced(sums, Sum{});
    } else {
      using Doubles = Vector<double, Isa::kBytes>;
      return reduced(__builtin_convertvector(half<0>(sums), Doubles) +
                         __builtin_convertvector(half<1>(sums), Doubles),
                     Sum{});
    }
  }

  template <Mode kMode, bool kMakeKeys>
  static Sums sweep(const T* values, int count, const SweepSettings<Real>& settings,
                    KeyPipeline pipeline) {
    constexpr Mode kUnfiltered = kMode == Mode::kPlain ? Mode::kPlain : Mode::kScaled;
    const Real scale = kMode == Mode::kPlain ? 1 : settings.scale;
    const Real shift = kMode == Mode::kPlain ? 0 : settings.shift;
    KeyMaker keys(settings.common_key);
    Bits zeros{};
    Filter filter;
    int masked = 0;
    Reals shifted{}, squares{}, l1{};
    Reals low = Reals{} + kInfinity, high = -low;
    for (int start = 0; start < count; start += kFoldEvery) {
      Reals part_shifted{}, part_squares{}, part_l1{};
      const int end = lesser(start + kFoldEvery, count);
      for (int i = start; i < end; i += kGroup) {
        const T* from = values + i;
        for (size_t line = 0; line < kGroup * sizeof(T); line += 64) {
          __builtin_prefetch(reinterpret_cast<const char*>(from) + kPrefetchBytes + line);
        }
        if (kMakeKeys && pipeline.tables) count_group_keys(pipeline.keys + i, pipeline.tables);
        Group x = load_group(from);
        Group gap{x.a * scale - shift, x.b * scale - shift, x.c * scale - shift,
                  x.d * scale - shift};
        Reals sum = (gap.a + gap.b) + (gap.c + gap.d);
        // Masks come in runs and NaN is rare, so that few groups need the filter itself.
        if (kMode != Mode::kFiltered || is_zero((Words)(sum - sum))) {
          low = smaller(low, smaller(smaller(x.a, x.b), smaller(x.c, x.d)));
          high = larger(high, larger(larger(x.a, x.b), larger(x.c, x.d)));
          if constexpr (kMakeKeys) keys.template write<kUnfiltered>(from, x, pipeline.keys + i);
        } else if (is_all_neginf(x)) {
          masked += kGroup;
          if constexpr (kMakeKeys) keys.write_zeros(pipeline.keys + i);
          continue;
        } else {
          // NaN and +inf would have left their mark on the sum.
          is_zero(~(Words)(sum < kInfinity)) ? filter.template apply<true>(x, gap, low, high)
                                             : filter.template apply<false>(x, gap, low, high);
          sum = (gap.a + gap.b) + (gap.c + gap.d);
          if constexpr (kMakeKeys) keys.template write<kMode>(from, x, pipeline.keys + i);
        }
        count_zeros(from, zeros);
        part_l1 += magnitude(x.a) * scale + magnitude(x.b) * scale + magnitude(x.c) * scale +
                   magnitude(x.d) * scale;
        part_shifted += sum;
        part_squares += gap.a * gap.a + gap.b * gap.b + gap.c * gap.c + gap.d * gap.d;
      }
      shifted += part_shifted;
      squares += part_squares;
      l1 += part_l1;
    }
    return {
        total_in_double(shifted), total_in_double(squares),
        total_in_double(l1),      reduced(low, Smallest{}),
        reduced(high, Largest{}), total(zeros),
        total(keys.common),       total(filter.nonfinite) + masked,
        total(filter.posinf),     total(filter.nonfinite - filter.posinf - filter.nan) + masked};
  }

  template <bool kMakeKeys>
  static Sweep<T> sweep_for(const SweepSettings<Real>& settings) {
    if (settings.filter) return sweep<Mode::kFiltered, kMakeKeys>;
    const bool plain =
        settings.scale == 1 && settings.shift == 0 && (!kMakeKeys || settings.common_key == kNoKey);
    return plain ? sweep<Mode::kPlain, kMakeKeys> : sweep<Mode::kScaled, kMakeKeys>;
  }

  static Sums moments(const T* values, int count, const SweepSettings<Real>& settings,
                      KeyPipeline pipeline) {
    const Sweep<T> run = pipeline.keys ? sweep_for<true>(settings) : sweep_for<false>(settings);
    return run(values, count, settings, pipeline);
  }

  static void linear_bins(const T* values, int count, LinearBins bins, int32_t* indices) {
    if constexpr (std::is_same_v<T, Float16>) {
      float widened[kBlockElements];
      for (int i = 0; i < count; i += kLanes) store(Isa::widen(values + i), widened + i);
      Sweeper<Isa, float>::linear_bins(widened, count, bins, indices);
    } else {
      for (int i = 0; i < count; ++i) {
        const Real value = static_cast<Real>(values[i]);
        indices[i] = bins.bin(value - value == 0 ? value : 0);
      }
    }
  }

  static HX_INLINE Reals load_in_order(const T* from) {
    if constexpr (std::is_same_v<T, BFloat16>) {
      return (Reals)(__builtin_convertvector(load<Vector<uint16_t, 2 * kLanes>>(from), Words)
                     << 16);
    } else if constexpr (std::is_same_v<T, Float16>) {
      return Isa::widen(from);
    } else {
      return load<Reals>(from);
    }
  }

  static HX_INLINE void fold(Reals part, double* sums) {
    for (int lane = 0; lane < kLanes; ++lane) sums[lane] += part[lane];
  }

  static void columns(const T* const* rows, int count, int width, Strip<Real>* strips) {
    for (int index = 0; index * kStripWidth < width; ++index) {
      Strip<Real>& strip = strips[index];
      for (int lane = 0; lane < kStripWidth; lane += kLanes) {
        const int column = strip_start(index, width) + lane;
        const Reals shift = load<Reals>(strip.shift + lane);
        Reals low = load<Reals>(strip.min + lane), high = load<Reals>(strip.max + lane);
        Words zeros = load<Words>(strip.zeros + lane);
        Reals shifted{}, squares{}, l1{};
#pragma GCC unroll 4
        for (int row = 0; row < count; ++row) {
          const Reals x = load_in_order(rows[row] + column), size = magnitude(x), gap = x - shift;
          low = smaller(low, x);
          high = larger(high, x);
          count_where((Words)size == 0, zeros);
          l1 += size;
          shifted += gap;
          squares += gap * gap;
        }
        store(low, strip.min + lane);
        store(high, strip.max + lane);
        store(zeros, strip.zeros + lane);
        fold(shifted, strip.shifted + lane);
        fold(squares, strip.squares + lane);
        fold(l1, strip.l1 + lane);
      }
    }
  }

  template <class To>
  static void cast_to(const void* from, void* to, int64_t count) {
    for (int64_t i = 0; i < count; ++i) {
      static_cast<To*>(to)[i] = cast<To>(static_cast<const T*>(from)[i]);
    }
  }
};

#define HX_CAST(type) Sweeper<Isa, T>::template cast_to<type>,
template <class Isa, class T>
constexpr Sweeps<T> kSweeps{Sweeper<Isa, T>::moments,
                            Sweeper<Isa, T>::linear_bins,
                            Sweeper<Isa, T>::columns,
                            {HX_FOR_EACH_CASTABLE(HX_CAST)}};
#undef HX_CAST

// A constant expression: an initialiser that ran at load time could use instructions that the
// processor lacks.
template <class Isa>
constexpr InstructionSet instruction_set(const char* name) {
  return {kSweeps<Isa, float>,
          kSweeps<Isa, double>,
          kSweeps<Isa, BFloat16>,
          kSweeps<Isa, Float16>,
          kPairSweeps<Isa, float, float>,
          kPairSweeps<Isa, float, double>,
          kPairSweeps<Isa, double, float>,
          kPairSweeps<Isa, double, double>,
          name};
}

}  // namespace
}  // namespace hx::cpu
