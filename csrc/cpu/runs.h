// Walks a view as runs along its innermost axis.
#pragma once

#include <cstdint>

#include "core/view.h"
#include "cpu/scanner.h"

namespace hx::cpu {

// Calls `visit(offset, count)` for the runs that make up the indices from `begin` to `end`.
template <class Visit>
void for_each_run(const View& view, int64_t begin, int64_t end, const Visit& visit) {
  const int64_t length = view.axes[0].size;
  for (int64_t index = begin, place = begin % length; index < end; place = 0) {
    const int64_t count = lesser(length - place, end - index);
    visit(view.offset_of(index), count);
    index += count;
  }
}

// Joins runs that follow each other in memory, such as the rows that a mask keeps.
template <class Source, class T>
class RunJoiner {
 public:
  RunJoiner(Scanner<T>& scanner, int64_t stride) : scanner_(scanner), stride_(stride) {}
  RunJoiner(const RunJoiner&) = delete;
  RunJoiner& operator=(const RunJoiner&) = delete;
  ~RunJoiner() { scanner_.add_run(start_, count_, stride_); }

  void add(const Source* run, int64_t count) {
    if (stride_ != 1 || run != start_ + count_) {
      scanner_.add_run(std::exchange(start_, run), std::exchange(count_, 0), stride_);
    }
    count_ += count;
  }

 private:
  Scanner<T>& scanner_;
  const int64_t stride_;
  const Source* start_ = nullptr;
  int64_t count_ = 0;
};

// Adds what the mask keeps of one channel's indices from `begin` to `end`.
template <class Source, class T>
void scan(const View& view, int64_t channel, int64_t begin, int64_t end, Scanner<T>& scanner) {
  const Source* const data = static_cast<const Source*>(view.data) + channel * view.channel.stride;
  const uint8_t* const mask = view.mask ? view.mask + channel * view.channel.mask_stride : nullptr;
  const Axis inner = view.axes[0];
  RunJoiner<Source, T> joiner(scanner, inner.stride);
  for_each_run(view, begin, end, [&](Offset offset, int64_t count) {
    if (inner.mask_stride) {
      scanner.add_masked_run(data + offset.element, count, inner, mask + offset.mask);
    } else if (!mask || mask[offset.mask]) {
      joiner.add(data + offset.element, count);
    }
  });
}

}  // namespace hx::cpu
