// The sweeps, written once in compiler vector types. Each isa_*.cpp includes this with its own
// target switched on, after cpu/sweep.h: shared inline functions must stay baseline code, since
// the linker may pick any file's copy of them.
#pragma once

#include "cpu/pair_sweep_impl.h"
#include "cpu/vectors.h"

namespace hx::cpu {
namespace {

// For processors without a float16 conversion.
template <int kVectorBytes>
struct PortableIsa {
  static constexpr int kBytes = kVectorBytes;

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

template <class T>
constexpr auto kInfinityBits = int32_t{kFloatInfinity};
template <>
constexpr auto kInfinityBits<double> = int64_t{0x7ff} << 52;
template <>
constexpr auto kInfinityBits<BFloat16> = int16_t{0x7f80};
template <>
constexpr auto kInfinityBits<Float16> = int16_t{0x7c00};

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
        const Halves is_common = (Halves)(top >> (kKeyShift - 16) == common_key);
        common -= is_common;
        top &= ~is_common;
      }
      top = larger(top, floor);
      top = (Halves)larger((SignedHalves)top, (SignedHalves)(floor | 0x8000));
      store((top >> (kKeyShift - 16)) + table, to);
    }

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
  using Bit = std::make_signed_t<std::conditional_t<sizeof(T) == 2, uint16_t, Word>>;
  using Bits = Vector<Bit, Isa::kBytes>;
  static constexpr Bit kSignBit = std::numeric_limits<Bit>::min();

  struct Counts {
    Bits zeros{}, nonfinite{}, posinf{}, neginf{};

    template <Mode kMode>
    HX_INLINE void add(const T* from) {
      constexpr Bit kInfinity = kInfinityBits<T>;
#pragma GCC unroll 4
      for (int i = 0; i < kGroup; i += Isa::kBytes / sizeof(T)) {
        const Bits bits = load<Bits>(from + i), size = bits & Bit{~kSignBit};
        zeros -= size == 0;
        if constexpr (kMode == Mode::kFiltered) {
          nonfinite -= size > Bit{kInfinity - 1};
          posinf -= bits == kInfinity;
          neginf -= bits == Bit{kInfinity | kSignBit};
        }
      }
    }
  };

  // No more than a block's elements, which fit any lane.
  template <class V>
  static HX_INLINE int total(V counts) {
    auto sum = counts[0];
    for (size_t lane = 1; lane < sizeof(V) / sizeof(sum); ++lane) sum += counts[lane];
    return sum;
  }

  // Takes what is not finite out of the extremes, and makes it 0 in the value and in its gap.
  static HX_INLINE void filter(Reals& x, Reals& gap, Reals& low, Reals& high) {
    const Words out = (Words)((SignedWords)magnitude(x) > kInfinityBits<Real> - 1);
    const Reals or_nan = (Reals)((Words)x | out);
    low = smaller(or_nan, low);
    high = larger(or_nan, high);
    x = (Reals)((Words)x & ~out);
    gap = (Reals)((Words)gap & ~out);
  }

  template <Mode kMode, bool kMakeKeys>
  static Sums sweep(const T* values, int count, const SweepSettings<Real>& settings,
                    KeyPipeline pipeline) {
    const Real scale = kMode == Mode::kPlain ? 1 : settings.scale;
    const Real shift = kMode == Mode::kPlain ? 0 : settings.shift;
    KeyMaker keys(settings.common_key);
    Counts counts;
    Reals shifted{}, squares{}, l1{};
    Reals low = Reals{} + std::numeric_limits<Real>::infinity(), high = -low;
    for (int start = 0; start < count; start += kFoldEvery) {
      Reals part_shifted{}, part_squares{}, part_l1{};
      const int end = lesser(start + kFoldEvery, count);
      for (int i = start; i < end; i += kGroup) {
        const T* from = values + i;
        for (size_t line = 0; line < kGroup * sizeof(T); line += 64) {
          __builtin_prefetch(reinterpret_cast<const char*>(from) + kPrefetchBytes + line);
        }
        if (kMakeKeys && pipeline.tables) count_group_keys(pipeline.keys + i, pipeline.tables);
        counts.template add<kMode>(from);
        Group x = load_group(from);
        Group gap{x.a * scale - shift, x.b * scale - shift, x.c * scale - shift,
                  x.d * scale - shift};
        if constexpr (kMode == Mode::kFiltered) {
          filter(x.a, gap.a, low, high);
          filter(x.b, gap.b, low, high);
          filter(x.c, gap.c, low, high);
          filter(x.d, gap.d, low, high);
        } else {
          low = smaller(low, smaller(smaller(x.a, x.b), smaller(x.c, x.d)));
          high = larger(high, larger(larger(x.a, x.b), larger(x.c, x.d)));
        }
        part_l1 += magnitude(x.a) * scale + magnitude(x.b) * scale + magnitude(x.c) * scale +
                   magnitude(x.d) * scale;
        part_shifted += (gap.a + gap.b) + (gap.c + gap.d);
        part_squares += gap.a * gap.a + gap.b * gap.b + gap.c * gap.c + gap.d * gap.d;
        if constexpr (kMakeKeys) keys.template write<kMode>(from, x, pipeline.keys + i);
      }
      shifted += part_shifted;
      squares += part_squares;
      l1 += part_l1;
    }

    Sums sums{0,
              0,
              0,
              low[0],
              high[0],
              total(counts.zeros),
              total(keys.common),
              total(counts.nonfinite),
              total(counts.posinf),
              total(counts.neginf)};
    for (int lane = 0; lane < kLanes; ++lane) {
      sums.shifted += shifted[lane];
      sums.squares += squares[lane];
      sums.l1 += l1[lane];
      sums.min = lesser<double>(sums.min, low[lane]);
      sums.max = greater<double>(sums.max, high[lane]);
    }
    return sums;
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
          zeros -= (Words)((Words)size == 0);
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
          kPairSweeps<Isa, float>,
          kPairSweeps<Isa, double>,
          name};
}

}  // namespace
}  // namespace hx::cpu
