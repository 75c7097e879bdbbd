// The element types that the kernels read, and the exact value of each.
#pragma once

#include <cstdint>
#include <type_traits>

#include "core/portable.h"

namespace hx {

constexpr uint32_t kFloatSign = 0x80000000u;
constexpr uint32_t kFloatInfinity = 0x7f800000u;
constexpr uint32_t kFloatNan = 0x7fc00000u;

// How a small float format spends the top of its range.
enum class Specials { kIeee, kNanIsAllOnes, kNanIsNegativeZero };

template <class Bits, int kMantissaBits, int kBias, Specials kSpecials>
struct SmallFloat {
  Bits bits;

  HX_HOST_DEVICE explicit operator float() const {
    constexpr int kSignBit = 8 * sizeof(Bits) - 1;
    constexpr uint32_t kAllOnes = (1u << kSignBit) - 1;
    constexpr uint32_t kTopExponent = kAllOnes >> kMantissaBits << kMantissaBits;
    const uint32_t sign = uint32_t{bits} >> kSignBit << 31;
    const uint32_t magnitude = bits & kAllOnes;

    uint32_t result = (magnitude << (23 - kMantissaBits)) + ((127u - kBias) << 23);
    if (magnitude >> kMantissaBits == 0) {
      const float smallest = bit_cast<float>((128u - kBias - kMantissaBits) << 23);
      result = bit_cast<uint32_t>(static_cast<float>(magnitude) * smallest);
    }
    if (kSpecials == Specials::kIeee && magnitude >= kTopExponent) {
      result = magnitude == kTopExponent ? kFloatInfinity : kFloatNan;
    }
    if (kSpecials == Specials::kNanIsAllOnes && magnitude == kAllOnes) result = kFloatNan;
    if (kSpecials == Specials::kNanIsNegativeZero && sign && !magnitude) result = kFloatNan;
    return bit_cast<float>(result | sign);
  }
};

using Float16 = SmallFloat<uint16_t, 10, 15, Specials::kIeee>;
using Float8E5M2 = SmallFloat<uint8_t, 2, 15, Specials::kIeee>;
using Float8E4M3 = SmallFloat<uint8_t, 3, 7, Specials::kNanIsAllOnes>;
using Float8E5M2Uz = SmallFloat<uint8_t, 2, 16, Specials::kNanIsNegativeZero>;
using Float8E4M3Uz = SmallFloat<uint8_t, 3, 8, Specials::kNanIsNegativeZero>;

// An unsigned power of two, with no zero.
struct Float8E8M0 {
  uint8_t bits;

  HX_HOST_DEVICE explicit operator float() const {
    if (bits == 0xff) return bit_cast<float>(kFloatNan);
    return bit_cast<float>(bits == 0 ? 1u << 22 : uint32_t{bits} << 23);
  }
};

struct BFloat16 {
  uint16_t bits;

  HX_HOST_DEVICE explicit operator float() const { return bit_cast<float>(uint32_t{bits} << 16); }
};

// Not `bool`: a tensor viewed as bool may hold any byte, and C++ allows only 0 and 1.
struct Bool {
  uint8_t bits;

  HX_HOST_DEVICE explicit operator float() const { return bits != 0; }
};

// The float type in which elements of type T are summed.
template <class T>
using RealFor = std::conditional_t<(sizeof(T) > 2 && !std::is_same_v<T, float>), double, float>;

// X(torch's name for the dtype, our element type)
#define HX_FOR_EACH_DTYPE(X)       \
  X(Float, float)                  \
  X(Double, double)                \
  X(BFloat16, BFloat16)            \
  X(Half, Float16)                 \
  X(Float8_e5m2, Float8E5M2)       \
  X(Float8_e4m3fn, Float8E4M3)     \
  X(Float8_e5m2fnuz, Float8E5M2Uz) \
  X(Float8_e4m3fnuz, Float8E4M3Uz) \
  X(Float8_e8m0fnu, Float8E8M0)    \
  X(Bool, Bool)                    \
  X(Char, int8_t)                  \
  X(Short, int16_t)                \
  X(Int, int32_t)                  \
  X(Long, int64_t)                 \
  X(Byte, uint8_t)                 \
  X(UInt16, uint16_t)              \
  X(UInt32, uint32_t)              \
  X(UInt64, uint64_t)

enum class DType {
#define HX_ENUMERATOR(name, type) name,
  HX_FOR_EACH_DTYPE(HX_ENUMERATOR)
#undef HX_ENUMERATOR
};

inline const char* name_of(DType dtype) {
#define HX_NAME(name, type) #name,
  constexpr const char* kNames[] = {HX_FOR_EACH_DTYPE(HX_NAME)};
#undef HX_NAME
  return kNames[static_cast<int>(dtype)];
}

// Calls `function` with a value of the element type that `dtype` stands for.
template <class Function>
void visit_dtype(DType dtype, Function&& function) {
  switch (dtype) {
#define HX_CASE(name, type) \
  case DType::name:         \
    return function(type{});
    HX_FOR_EACH_DTYPE(HX_CASE)
#undef HX_CASE
  }
}

inline int size_of(DType dtype) {
  int bytes = 0;
  visit_dtype(dtype, [&](auto element) { bytes = sizeof(element); });
  return bytes;
}

inline bool is_summed_in_double(DType dtype) {
  bool wide = false;
  visit_dtype(dtype, [&](auto element) { wide = sizeof(RealFor<decltype(element)>) == 8; });
  return wide;
}

}  // namespace hx
