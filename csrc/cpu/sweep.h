// The inner loops, which are all that differs between instruction sets.
#pragma once

#include <cstdint>
#include <type_traits>
#include <vector>

#include "core/binning.h"
#include "core/elements.h"

namespace hx::cpu {

// A block stays in the L1 cache for as long as it is worked on.
constexpr int kBlockElements = 4096;
// A sweep takes a multiple of this many elements, which is four of the widest vectors.
constexpr int kSweepStep = 64;
// Neighbours count into different tables, so that similar values do not wait on one counter.
constexpr int kTables = 2;
// The padding keeps one key's counters out of the same cache set.
constexpr int kTableStride = kKeys + 528;

struct Sums {
  double shifted;  // Of x - shift.
  double squares;  // Of (x - shift)^2.
  double l1;
  double min;
  double max;
  int64_t zeros;
};

// A block's keys are counted while the next block is swept. The scalar increments then overlap the
// vector arithmetic, and a block that turns out to hold NaN has touched no counter.
struct KeyPipeline {
  uint16_t* keys;  // Each includes the offset of its table.
  uint32_t* tables;
  bool count_previous;  // `keys` holds as many keys to count as this sweep will write.
};

// With a null `pipeline`, a sweep makes no keys.
template <class T>
using Sweep = Sums (*)(const T* values, int count, RealFor<T> shift, const KeyPipeline* pipeline);

template <class T>
using LinearSweep = void (*)(const T* values, int count, LinearBins bins, int32_t* indices);

template <class T>
struct Sweeps {
  Sweep<T> moments;
  LinearSweep<T> linear_bins;
};

// The bases are the element types that are read in place; the others are converted block by block.
struct InstructionSet : Sweeps<float>, Sweeps<double>, Sweeps<BFloat16>, Sweeps<Float16> {
  const char* name;
};

template <class T>
using SweptAs = std::conditional_t<std::is_base_of_v<Sweeps<T>, InstructionSet>, T, RealFor<T>>;

extern const InstructionSet kBaseline;
#if defined(__x86_64__)
extern const InstructionSet kAvx2;
extern const InstructionSet kAvx512;
#elif defined(__aarch64__)
extern const InstructionSet kNeon;
#endif

// Those that this processor runs, fastest first.
std::vector<const InstructionSet*> supported_instruction_sets();

}  // namespace hx::cpu
