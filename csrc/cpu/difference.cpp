#include <cmath>
#include <limits>
#include <vector>

#include "cpu/kernels.h"
#include "cpu/runs.h"
#include "cpu/tasks.h"

namespace hx::cpu {
namespace {

// One tensor's blocks as T. Those that are T and contiguous already are read in place.
template <class T>
class BlockReader {
 public:
  BlockReader(const InstructionSet& isa, const View& view) : isa_(isa), view_(view) {}

  // Padded with NaN to the size of a sweep.
  const T* read(int64_t begin, int count) {
    const Axis inner = view_.axes[0];
    const int padding = -count & (kSweepStep - 1);
    if (view_.dtype == kDType && inner.stride == 1 && !padding &&
        begin % inner.size + count <= inner.size) {
      return static_cast<const T*>(view_.data) + view_.offset_of(begin).element;
    }
    visit_dtype(view_.dtype, [&](auto element) { stage<decltype(element)>(begin, count); });
    std::fill_n(stage_ + count, padding, std::numeric_limits<T>::quiet_NaN());
    return stage_;
  }

 private:
  static constexpr DType kDType = std::is_same_v<T, float> ? DType::Float : DType::Double;

  template <class Source>
  void stage(int64_t begin, int count) {
    const int64_t stride = view_.axes[0].stride;
    T* to = stage_;
    for_each_run(view_, begin, begin + count, [&](Offset offset, int64_t length) {
      const Source* const from = static_cast<const Source*>(view_.data) + offset.element;
      T* const run = std::exchange(to, to + length);
      if constexpr (std::is_same_v<SweptAs<Source>, Source>) {
        const Sweeps<Source>& sweeps = isa_;
        if (stride == 1) return sweeps.cast_to[static_cast<int>(kDType)](from, run, length);
      }
      for (int64_t i = 0; i < length; ++i) run[i] = static_cast<RealFor<Source>>(from[i * stride]);
    });
  }

  const InstructionSet& isa_;
  const View& view_;
  alignas(64) T stage_[kBlockElements];
};

template <class A, class B>
class PairScanner {
 public:
  PairScanner(const InstructionSet& isa, const PairedViews& views)
      : sweeps_(isa), places_(views.places), a_(isa, views.a), b_(isa, views.b) {}

  // All but `max_index`, which would cost every element what only a few blocks need.
  Difference scan(int64_t begin, int64_t end) {
    Difference all{};
    bool careful = false;
    for (; begin < end; begin += kBlockElements) {
      const int count = lesser<int64_t>(end - begin, kBlockElements);
      const PairSums sums = sum(a_.read(begin, count), b_.read(begin, count), count, careful);
      all = merged(all, difference_of(sums, 0));
      careful = sums.finite < count;
    }
    return all;
  }

  // The first place with this gap, or `best` if that is earlier.
  int64_t find(int64_t begin, int64_t end, double gap, int64_t best) {
    const int64_t stride = places_.axes[0].stride;
    for (; begin < end && best > 0; begin += kBlockElements) {
      const int count = lesser<int64_t>(end - begin, kBlockElements);
      const A* a = nullptr;
      const B* b = nullptr;
      int64_t done = 0;
      for_each_run(places_, begin, begin + count, [&](Offset first, int64_t length) {
        for (int64_t i = 0; i < length && first.element + i * stride < best; ++i) {
          if (!a) a = a_.read(begin, count), b = b_.read(begin, count);
          const double x = a[done + i], y = b[done + i];
          if (std::fabs(x - y) == gap && both_finite(x, y)) best = first.element + i * stride;
        }
        done += length;
      });
    }
    return best;
  }

 private:
  static bool both_finite(double a, double b) { return std::isfinite(a) && std::isfinite(b); }

  // The plain sweep's own sums show whether it met NaN, an infinity or an extreme magnitude.
  static bool is_sound(const PairSums& plain) {
    const auto in_range = [](double squares, bool is_float) {
      return squares < 0x1p800 && (squares > 0x1p-800 || is_float);
    };
    return in_range(plain.a.squares, std::is_same_v<A, float>) &&
           in_range(plain.b.squares, std::is_same_v<B, float>) && needs_no_scale(plain.gap.largest);
  }

  PairSums sum(const A* a, const B* b, int count, bool careful) const {
    const int padded = ceil_div(count, kSweepStep) * kSweepStep;
    PairSums empty;
    int first = 0;
    while (first < count && !both_finite(a[first], b[first])) ++first;
    if (first < count) empty.a.shift = a[first], empty.b.shift = b[first];
    if (!careful) {
      if (const PairSums plain = sweeps_.plain(a, b, padded, empty); is_sound(plain)) return plain;
    }
    const PairSums sums = sweeps_.careful(a, b, padded, empty);
    return needs_no_scale(sums) ? sums : sweeps_.careful(a, b, padded, with_scales(sums));
  }

  const PairSweeps<A, B>& sweeps_;
  const View& places_;
  BlockReader<A> a_;
  BlockReader<B> b_;
};

// The cuts depend on the size alone and merge in order, so the thread count changes no result.
template <class A, class B>
Difference difference_as(const Context& context, const PairedViews& views) {
  const int64_t elements = views.a.numel, size = task_size(elements);
  const auto end_of = [&](int64_t task) { return lesser((task + 1) * size, elements); };
  std::vector<Difference> pieces(ceil_div(elements, size));
  run_tasks(context, pieces.size(), elements, [&](TaskQueue& queue) {
    PairScanner<A, B> scanner(context.isa, views);
    for (int64_t task; queue.take(task);) pieces[task] = scanner.scan(task * size, end_of(task));
  });
  Difference all{};
  for (const Difference& piece : pieces) all = merged(all, piece);
  if (all.finite == 0) return all;

  PairScanner<A, B> scanner(context.isa, views);
  all.max_index = elements;
  for (size_t task = 0; task < pieces.size(); ++task) {
    if (pieces[task].max_difference != all.max_difference) continue;
    all.max_index = scanner.find(task * size, end_of(task), all.max_difference, all.max_index);
  }
  return all;
}

}  // namespace

void difference(const Context& context, const PairedViews& views, Difference* result) {
  constexpr decltype(&difference_as<float, float>) kByWidth[2][2] = {
      {difference_as<float, float>, difference_as<float, double>},
      {difference_as<double, float>, difference_as<double, double>}};
  const bool wide_a = is_summed_in_double(views.a.dtype),
             wide_b = is_summed_in_double(views.b.dtype);
  *result = kByWidth[wide_a][wide_b](context, views);
}

}  // namespace hx::cpu
