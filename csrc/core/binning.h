// Which bin a finite value belongs to. In both kinds of histogram, the first counter holds what
// lies below the edges and the last what lies above.
#pragma once

#include <cmath>
#include <cstdint>

#include "core/elements.h"
#include "core/portable.h"

namespace hx {

// A value's key is the top of its float32 form: sign, exponent and five bits of mantissa.
constexpr int kKeyShift = 18;
constexpr int kKeysPerOctave = 32;
constexpr int kExponents = 256;
constexpr int kKeySign = kExponents * kKeysPerOctave;
constexpr int kKeys = 2 * kKeySign;

// Magnitudes in [2^-64, 2^64) get a bin per key; the rest of float32's range a bin per octave.
// Zeros and subnormals of both signs share the centre. pyhookext/kernels/binning.py has the edges.
constexpr int kFirstFineExponent = 127 - 64;
constexpr int kEndFineExponent = 127 + 64;
constexpr int kCentreBin =
    kExponents - 1 + (kEndFineExponent - kFirstFineExponent) * (kKeysPerOctave - 1);
constexpr int kLogCounters = 2 * kCentreBin + 1;

constexpr int64_t kMaxLinearBins = 1 << 20;

HX_HOST_DEVICE int key_of(float value) {
  return static_cast<int>(bit_cast<uint32_t>(value) >> kKeyShift);
}

// Truncates, because rounding to float32 could carry a value over an edge. Magnitudes past
// float32's range get the exponent of infinity, which maps to the outer counters.
HX_HOST_DEVICE int key_of(double value) {
  const int top = static_cast<int>(bit_cast<uint64_t>(value) >> 47);
  const int magnitude = (top & 0xffff) - (1023 - 127) * kKeysPerOctave;
  return (top >> 16) * kKeySign + clamped(magnitude, 0, kKeySign - 1);
}

// How many bins from the centre a key without its sign lies, if it is among the fine bins.
HX_HOST_DEVICE int fine_distance(int magnitude) {
  return magnitude - kFirstFineExponent * (kKeysPerOctave - 1);
}

// The same for any key: three lines that cross where the fine bins begin and end.
HX_HOST_DEVICE int log_distance(int magnitude) {
  const int exponent = magnitude / kKeysPerOctave;
  const int past_fine = exponent + (kEndFineExponent - kFirstFineExponent) * (kKeysPerOctave - 1);
  return lesser(greater(exponent, fine_distance(magnitude)), past_fine);
}

HX_HOST_DEVICE int log_bin(int key) {
  const int distance = log_distance(key & (kKeySign - 1));
  return key & kKeySign ? kCentreBin - distance : kCentreBin + distance;
}

struct LinearBins {
  int count;
  double low;
  double high;

  // torch.histc's arithmetic in float64, so that values next to an edge fall on the same side.
  HX_HOST_DEVICE int bin(double value) const {
    const double position = (value - low) * count / (high - low);
    const double inside = clamped(position, 0.0, count - 1.0);
    // Written without branches or integer masks, so that a loop over it vectorises well.
    const double past_edges = (value < low ? 0.0 : 1.0) + (value > high ? 1.0 : 0.0);
    return static_cast<int>(trunc(inside) + past_edges);
  }
};

// Where a kernel adds its counts.
struct Histogram {
  enum class Kind { kNone, kLog, kLinear };

  Kind kind;
  int64_t* counters;
  LinearBins linear;
};

}  // namespace hx
