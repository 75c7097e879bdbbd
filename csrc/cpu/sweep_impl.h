// The sweeps, written once in compiler vector types. Each isa_*.cpp includes this with its own
// target switched on, after cpu/sweep.h: shared inline functions must stay baseline code, since
// the linker may pick any file's copy of them.
#pragma once

#define HX_INLINE inline __attribute__((always_inline))

namespace hx::cpu {
namespace {

template <class Element, int kBytes>
struct VectorOf {
  typedef Element type __attribute__((vector_size(kBytes)));
};

template <class Element, int kBytes>
using Vector = typename VectorOf<Element, kBytes>::type;

template <class V>
HX_INLINE V load(const void* from) {
  V vector;
  __builtin_memcpy(&vector, from, sizeof(V));
  return vector;
}

template <class V>
HX_INLINE void store(V vector, void* to) {
  __builtin_memcpy(to, &vector, sizeof(V));
}

template <class V>
HX_INLINE V smaller(V a, V b) {
  return a < b ? a : b;
}

template <class V>
HX_INLINE V larger(V a, V b) {
  return a > b ? a : b;
}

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

template <class Isa, class T>
struct Sweeper {
  using Real = RealFor<T>;
  using Word = typename Strip<Real>::Word;
  using Reals = Vector<Real, Isa::kBytes>;
  using Words = Vector<Word, Isa::kBytes>;
  using Halves = Vector<uint16_t, Isa::kBytes>;
  using SignedHalves = Vector<int16_t, Isa::kBytes>;

  static constexpr int kLanes = Isa::kBytes / sizeof(Real);
  static constexpr int kHalfLanes = Isa::kBytes / 2;
  static constexpr int kGroup = 4 * kLanes;
  // Sums are folded after this many additions, which bounds their rounding error.
  static constexpr int kFoldEvery = 16 * kGroup;
  static constexpr int kPrefetchBytes = 2048;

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

  // The top 16 bits of a double's float32 form, as key_of(double) has them below 2^128.
  static HX_INLINE Words narrowed(Reals x) {
    const Words floored = (Words)larger(magnitude(x), Reals{} + 0x1p-127);
    return ((floored >> 45) - ((1023 - 127) << 7)) | ((Words)x >> 63 << 15);
  }

  static HX_INLINE Halves top_halves(Reals a, Reals b) {
    return (Halves)((Words)a >> 16 | ((Words)b & 0xffff0000));
  }

  struct KeyLanes {
    Halves floor;
    Halves table;
  };

  static HX_INLINE KeyLanes key_lanes() {
    KeyLanes lanes{};
    for (int lane = 0; lane < kHalfLanes; ++lane) {
      lanes.floor[lane] = lane << (kKeyShift - 16);
      lanes.table[lane] = lane % kTables * kTableStride;
    }
    return lanes;
  }

  // Zeros would pile onto one counter. All keys with a zero exponent mean the centre bin, so each
  // lane raises its zeros to a key of its own: +0 by the unsigned maximum, -0 by the signed one.
  static HX_INLINE void store_keys(Halves top, const KeyLanes& lanes, uint16_t* to) {
    top = larger(top, lanes.floor);
    top = (Halves)larger((SignedHalves)top, (SignedHalves)(lanes.floor | 0x8000));
    store((top >> (kKeyShift - 16)) + lanes.table, to);
  }

  static HX_INLINE void store_group_keys(const T* from, const Group& x, const KeyLanes& lanes,
                                         uint16_t* to) {
    if constexpr (std::is_same_v<T, double>) {
      const Words top =
          narrowed(x.a) | narrowed(x.b) << 16 | narrowed(x.c) << 32 | narrowed(x.d) << 48;
      store_keys((Halves)top, lanes, to);
    } else if constexpr (std::is_same_v<T, BFloat16>) {
      store_keys(load<Halves>(from), lanes, to);
      store_keys(load<Halves>(from + kHalfLanes), lanes, to + kHalfLanes);
    } else {
      store_keys(top_halves(x.a, x.b), lanes, to);
      store_keys(top_halves(x.c, x.d), lanes, to + kHalfLanes);
    }
  }

  static HX_INLINE void count_group_keys(const uint16_t* keys, uint32_t* tables) {
#pragma GCC unroll 32
    for (int i = 0; i < kGroup; i += 2) {
      const uint32_t pair = load<uint32_t>(keys + i);
      ++tables[pair & 0xffff];
      ++tables[pair >> 16];
    }
  }

  using ZeroCounts = std::conditional_t<sizeof(T) == 2, Halves, Words>;

  // Minus the number of zeros, in lanes as wide as the element.
  static HX_INLINE ZeroCounts zeros_in(const T* from, const Group& size) {
    if constexpr (sizeof(T) == 2) {
      return (Halves)(((load<Halves>(from) & 0x7fff) == 0) +
                      ((load<Halves>(from + kHalfLanes) & 0x7fff) == 0));
    } else {
      return (Words)(((Words)size.a == 0) + ((Words)size.b == 0) + ((Words)size.c == 0) +
                     ((Words)size.d == 0));
    }
  }

  template <bool kMakeKeys, bool kCountKeys, bool kShift = true>
  static Sums sweep(const T* values, int count, Real shift, uint16_t* keys, uint32_t* tables) {
    const KeyLanes lanes = key_lanes();
    Reals shifted{}, squares{}, l1{};
    Reals low = load_group(values).a, high = low;
    ZeroCounts zeros{};
    for (int start = 0; start < count; start += kFoldEvery) {
      Reals part_shifted{}, part_squares{}, part_l1{};
      const int end = lesser(start + kFoldEvery, count);
      for (int i = start; i < end; i += kGroup) {
        const T* from = values + i;
        for (size_t line = 0; line < kGroup * sizeof(T); line += 64) {
          __builtin_prefetch(reinterpret_cast<const char*>(from) + kPrefetchBytes + line);
        }
        if constexpr (kCountKeys) count_group_keys(keys + i, tables);
        const Group x = load_group(from);
        if constexpr (kMakeKeys) store_group_keys(from, x, lanes, keys + i);

        low = smaller(low, smaller(smaller(x.a, x.b), smaller(x.c, x.d)));
        high = larger(high, larger(larger(x.a, x.b), larger(x.c, x.d)));
        const Group size{magnitude(x.a), magnitude(x.b), magnitude(x.c), magnitude(x.d)};
        part_l1 += (size.a + size.b) + (size.c + size.d);
        zeros -= zeros_in(from, size);
        const Group gap = kShift ? Group{x.a - shift, x.b - shift, x.c - shift, x.d - shift} : x;
        part_shifted += (gap.a + gap.b) + (gap.c + gap.d);
        part_squares += gap.a * gap.a + gap.b * gap.b + gap.c * gap.c + gap.d * gap.d;
      }
      shifted += part_shifted;
      squares += part_squares;
      l1 += part_l1;
    }

    Sums sums{0, 0, 0, low[0], high[0], 0};
    for (int lane = 0; lane < kLanes; ++lane) {
      sums.shifted += shifted[lane];
      sums.squares += squares[lane];
      sums.l1 += l1[lane];
      sums.min = lesser<double>(sums.min, low[lane]);
      sums.max = greater<double>(sums.max, high[lane]);
    }
    for (size_t lane = 0; lane < Isa::kBytes / sizeof(T); ++lane) sums.zeros += zeros[lane];
    return sums;
  }

  static Sums moments(const T* values, int count, Real shift, const KeyPipeline* pipeline) {
    // Without keys the arithmetic is the limit, and most data need no shift.
    if (!pipeline && shift == 0)
      return sweep<false, false, false>(values, count, 0, nullptr, nullptr);
    if (!pipeline) return sweep<false, false>(values, count, shift, nullptr, nullptr);
    if (pipeline->count_previous) {
      return sweep<true, true>(values, count, shift, pipeline->keys, pipeline->tables);
    }
    return sweep<true, false>(values, count, shift, pipeline->keys, nullptr);
  }

  static void linear_bins(const T* values, int count, LinearBins bins, int32_t* indices) {
    if constexpr (std::is_same_v<T, Float16>) {
      float widened[kBlockElements];
      for (int i = 0; i < count; i += kLanes) store(Isa::widen(values + i), widened + i);
      Sweeper<Isa, float>::linear_bins(widened, count, bins, indices);
    } else {
      for (int i = 0; i < count; ++i) indices[i] = bins.bin(static_cast<Real>(values[i]));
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
  return {kSweeps<Isa, float>, kSweeps<Isa, double>, kSweeps<Isa, BFloat16>, kSweeps<Isa, Float16>,
          name};
}

}  // namespace
}  // namespace hx::cpu
