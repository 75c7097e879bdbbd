// Per-channel moments where the channel is the innermost axis: rows are swept side by side.
#pragma once

#include <limits>
#include <vector>

#include "core/view.h"
#include "cpu/estimate.h"
#include "cpu/runs.h"
#include "cpu/scanner.h"

namespace hx::cpu {

inline bool has_columns(const View& view) {
  const Axis& channel = view.channel;
  return channel.stride == 1 && channel.mask_stride == 0 && channel.size >= kStripWidth;
}

template <class T>
class ColumnScanner {
 public:
  ColumnScanner(const InstructionSet& isa, ThreadHistogram& counts) : isa_(isa), counts_(counts) {}

  // Writes the moments of `width` channels from `first`, over the rows from `begin` to `end`.
  void scan(const View& view, int64_t first, int width, int64_t begin, int64_t end, Moments* out) {
    find_rows(view, first, begin, end);
    if (rows_.empty()) return;
    choose_shifts(width);
    sweep(width);
    for (size_t strip = 0; strip < strips_.size(); ++strip) {
      for (int lane = 0; lane < kStripWidth; ++lane) {
        const int column = strip_start(strip, width) + lane;
        out[column] = moments_of(strips_[strip], lane, column);
      }
    }
  }

 private:
  using Real = RealFor<T>;

  void find_rows(const View& view, int64_t first, int64_t begin, int64_t end) {
    const T* const data = static_cast<const T*>(view.data) + first;
    const Axis inner = view.axes[0];
    rows_.clear();
    for_each_run(view, begin, end, [&](Offset offset, int64_t count) {
      for (int64_t i = 0; i < count; ++i) {
        if (view.mask && !view.mask[offset.mask + i * inner.mask_stride]) continue;
        rows_.push_back(data + offset.element + i * inner.stride);
      }
    });
  }

  // Each channel is summed around the mean of a sample. The rows are spaced unevenly, so that they
  // are not all first tokens, or all at the edge of an image.
  void choose_shifts(int width) {
    const size_t count = lesser<size_t>(rows_.size(), kTileRows);
    const size_t spacing = rows_.size() / count;
    const T* sample[kTileRows];
    for (size_t i = 0; i < count; ++i) sample[i] = rows_[i * spacing + i * 7 % spacing];
    strips_.assign(ceil_div(width, kStripWidth), Strip<Real>{});
    sweeps_.columns(sample, count, width, strips_.data());

    for (Strip<Real>& strip : strips_) {
      Strip<Real> empty{};
      for (int lane = 0; lane < kStripWidth; ++lane) {
        empty.shift[lane] = static_cast<Real>(strip.shifted[lane] * (1.0 / count));
        empty.min[lane] = std::numeric_limits<Real>::infinity();
        empty.max[lane] = -std::numeric_limits<Real>::infinity();
      }
      strip = empty;
    }
  }

  // The histogram and the columns take turns on a tile, which memory thus delivers only once.
  void sweep(int width) {
    Scanner<T> binner(isa_, counts_);
    for (size_t start = 0; start < rows_.size(); start += kTileRows) {
      const int count = lesser<size_t>(rows_.size() - start, kTileRows);
      if (counts_.histogram().kind != Histogram::Kind::kNone) {
        RunJoiner<T, T> joiner(binner, 1);
        for (int row = 0; row < count; ++row) joiner.add(rows_[start + row], width);
      }
      sweeps_.columns(&rows_[start], count, width, strips_.data());
    }
    binner.finish();
  }

  Moments moments_of(const Strip<Real>& strip, int lane, int column) const {
    Sums sums{};
    sums.shifted = strip.shifted[lane], sums.squares = strip.squares[lane];
    sums.l1 = strip.l1[lane], sums.zeros = strip.zeros[lane];
    sums.min = strip.min[lane], sums.max = strip.max[lane];
    const auto [trusted, moments] = estimate(sums, rows_.size(), Real{1}, strip.shift[lane]);
    return trusted ? moments : rescanned(column);
  }

  Moments rescanned(int column) const {
    const Histogram none{};
    ThreadHistogram uncounted(none, 1);
    Scanner<T> scanner(isa_, uncounted);
    for (const T* row : rows_) scanner.add_run(row + column, 1, 0);
    return scanner.finish();
  }

  const InstructionSet& isa_;
  const Sweeps<T>& sweeps_ = isa_;
  ThreadHistogram& counts_;
  std::vector<const T*> rows_;
  std::vector<Strip<Real>> strips_;
};

}  // namespace hx::cpu
