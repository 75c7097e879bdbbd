// A capture buffer, and the casts on the way into it.
#pragma once

#include <cstdint>
#include <type_traits>

#include "core/elements.h"
#include "core/portable.h"

namespace hx {

struct Cursor {
  int64_t position;  // The sum of all advances. Its slot was written last.
  int64_t scratch;   // For a kernel's own use, and zero between kernels.
};

// One call of the `store` op: move the cursor on, and copy the input to the start of its slot.
struct RingWrite {
  void* slots;
  DType dtype;  // The input's own, or else both are among HX_FOR_EACH_CASTABLE.
  int64_t slot_count;
  int64_t slot_elements;
  Cursor* cursor;
  int64_t advance;

  // In elements. Call it before the cursor has moved.
  HX_HOST_DEVICE int64_t slot_offset() const {
    return (static_cast<uint64_t>(cursor->position) + advance) % slot_count * slot_elements;
  }
};

// They lead HX_FOR_EACH_DTYPE, so a DType is also an index among them.
#define HX_FOR_EACH_CASTABLE(X) X(float) X(double) X(BFloat16) X(Float16)
constexpr int kCastableTypes = 4;

HX_HOST_DEVICE bool is_castable(DType dtype) { return static_cast<int>(dtype) < kCastableTypes; }

// Rounds to nearest even, by way of float32 as torch does. Free of branches, so that it vectorises.
template <class To, class From>
HX_HOST_DEVICE To cast(From from) {
  if constexpr (std::is_same_v<To, From>) {
    return from;
  } else if constexpr (std::is_floating_point_v<To>) {
    return static_cast<float>(from);
  } else {
    const uint32_t bits = bit_cast<uint32_t>(static_cast<float>(from));
    const int32_t magnitude = bits & ~kFloatSign;
    const bool nan = magnitude > static_cast<int32_t>(kFloatInfinity);
    if constexpr (std::is_same_v<To, BFloat16>) {
      return {static_cast<uint16_t>((nan ? kFloatNan : bits + 0x7fff + (bits >> 16 & 1)) >> 16)};
    } else {
      // Adding 0.5 lets the float unit round a subnormal half into the lowest bits.
      const int32_t subnormal = bit_cast<int32_t>(bit_cast<float>(magnitude) + 0.5f) - (126 << 23);
      const int32_t normal = (magnitude - (112 << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
      const int32_t half = magnitude < (113 << 23) ? subnormal : lesser(normal, 0x7c00);
      return {static_cast<uint16_t>((nan ? 0x7e00 : half) | (bits >> 31 << 15))};
    }
  }
}

}  // namespace hx
