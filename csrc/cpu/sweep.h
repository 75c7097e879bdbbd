// The inner loops, which are all that differs between instruction sets.
#pragma once

#include <cstdint>
#include <limits>
#include <type_traits>
#include <utility>
#include <vector>

#include "core/binning.h"
#include "core/difference.h"
#include "core/elements.h"
#include "core/ring.h"

namespace hx::cpu {

// A block stays in the L1 cache for as long as it is worked on.
constexpr int kBlockElements = 4096;
// A sweep takes a multiple of this many elements, which is four of the widest vectors.
constexpr int kSweepStep = 64;
// Neighbours count into different tables, so that similar values do not wait on one counter.
constexpr int kTables = 2;
// The padding keeps one key's counters out of the same cache set.
constexpr int kTableStride = kKeys + 528;

constexpr int kNoKey = 0xffff;

// The defaults suit ordinary data, and are the fastest.
template <class Real>
struct SweepSettings {
  Real scale = 1;  // A power of two.
  Real shift = 0;
  // Values with this key would all wait on one counter. They get the keys of zeros instead.
  int common_key = kNoKey;
  // Leaves NaN and infinities out of the sums, and gives them the keys of zeros.
  bool filter = false;
};

struct Sums {
  double shifted;  // Of scale * x - shift.
  double squares;  // Of its square.
  double l1;       // Of scale * x.
  double min;
  double max;
  int64_t zeros;
  int64_t common;  // The values with the common key, where keys are made.
  // These are 0 without the filter.
  int64_t nonfinite;
  int64_t posinf;
  int64_t neginf;
};

// A block's keys are counted while the next block is swept. The scalar increments then overlap the
// vector arithmetic, and a block that has to be swept again has touched no counter.
struct KeyPipeline {
  uint16_t* keys;    // Each includes the offset of its table. Null to make none.
  uint32_t* tables;  // If not null, `keys` holds as many keys to count as this sweep will write.
};

template <class T>
using Sweep = Sums (*)(const T* values, int count, const SweepSettings<RealFor<T>>& settings,
                       KeyPipeline pipeline);

// A value that is not finite gets the bin of zero.
template <class T>
using LinearSweep = void (*)(const T* values, int count, LinearBins bins, int32_t* indices);

// Where the channel is the innermost axis, a vector holds neighbouring channels.
constexpr int kStripWidth = 16;
// The rows that are summed in registers before the sums are folded into a strip.
constexpr int kTileRows = 16;

// The running sums of kStripWidth channels, as in `Sums`.
template <class Real>
struct alignas(64) Strip {
  using Word = std::conditional_t<sizeof(Real) == 4, uint32_t, uint64_t>;

  Real shift[kStripWidth];
  Real min[kStripWidth];
  Real max[kStripWidth];
  Word zeros[kStripWidth];
  double shifted[kStripWidth];
  double squares[kStripWidth];
  double l1[kStripWidth];
};

// The last strip overlaps the one before it, so that no read passes the end of a row.
inline int strip_start(int strip, int width) {
  return lesser(strip * kStripWidth, width - kStripWidth);
}

template <class T>
using ColumnSweep = void (*)(const T* const* rows, int count, int width, Strip<RealFor<T>>* strips);

using Cast = void (*)(const void* from, void* to, int64_t count);

template <class T>
struct Sweeps {
  Sweep<T> moments;
  LinearSweep<T> linear_bins;
  ColumnSweep<T> columns;
  Cast cast_to[kCastableTypes];
};

// Each adds two blocks to empty sums, which give the shifts and scales.
template <class A, class B>
struct PairSweeps {
  // For finite values that need no scale. It finds the largest gap, but not the largest values.
  PairSums (*plain)(const A* a, const B* b, int count, PairSums empty);
  PairSums (*careful)(const A* a, const B* b, int count, PairSums empty);
};

// The bases are the element types that are read in place; the others are converted block by block.
struct InstructionSet : Sweeps<float>,
                        Sweeps<double>,
                        Sweeps<BFloat16>,
                        Sweeps<Float16>,
                        PairSweeps<float, float>,
                        PairSweeps<float, double>,
                        PairSweeps<double, float>,
                        PairSweeps<double, double> {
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
