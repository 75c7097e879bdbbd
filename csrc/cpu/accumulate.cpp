#include "cpu/kernels.h"

#include <optional>
#include <vector>

#include "cpu/columns.h"
#include "cpu/runs.h"
#include "cpu/state_lock.h"
#include "cpu/tasks.h"
#include "cpu/thread_histogram.h"

namespace hx::cpu {
namespace {

// Each channel is cut into pieces. The cuts depend on the sizes alone, and the pieces merge in
// order, so the thread count changes no result.
struct Pieces {
  Pieces(const View& view, int64_t size)
      : size(size), count(ceil_div(view.numel, size)), moments(count * view.channel.size) {}

  const int64_t size;
  const int64_t count;
  std::vector<Moments> moments;  // All channels of the first piece, then of the second.
};

template <class Source, class T>
Pieces by_runs(const Context& context, const View& view, const Histogram& histogram, float factor) {
  const int64_t channels = view.channel.size, elements = view.numel * channels;
  Pieces pieces(view, task_size(elements));
  const int64_t units = pieces.moments.size();
  const int64_t per_task = greater(ceil_div(units, kMaxTasks), pieces.size / view.numel);
  run_tasks(context, ceil_div(units, per_task), elements, [&](TaskQueue& queue) {
    ThreadHistogram counts(histogram, view.repeats);
    Scanner<T> scanner(context.isa, counts, factor);
    for (int64_t task; queue.take(task);) {
      for (int64_t unit = task * per_task; unit < lesser((task + 1) * per_task, units); ++unit) {
        const int64_t begin = unit / channels * pieces.size;
        scan<Source>(view, unit % channels, begin, lesser(begin + pieces.size, view.numel),
                     scanner);
        pieces.moments[unit] = scanner.finish();
      }
    }
  });
  return pieces;
}

template <class T>
Pieces by_columns(const Context& context, const View& view, const Histogram& histogram) {
  // A band's strips fit the L2 cache. Every piece costs a merge per channel, so they are long,
  // except that a small tensor still gets a few.
  constexpr int64_t kBandWidth = 4096, kLongPiece = 2048, kShortPiece = 128, kFewPieces = 4;
  const int64_t channels = view.channel.size, rows = view.numel;
  const int64_t bands = lesser(ceil_div(channels, kBandWidth), kMaxTasks);
  const int64_t wanted = greater(rows / kLongPiece, lesser(rows / kShortPiece, kFewPieces) / bands);
  Pieces pieces(view, ceil_div(rows, clamped<int64_t>(wanted, 1, kMaxTasks / bands)));
  run_tasks(context, pieces.count * bands, rows * channels, [&](TaskQueue& queue) {
    ThreadHistogram counts(histogram, view.repeats);
    ColumnScanner<T> scanner(context.isa, counts);
    for (int64_t task; queue.take(task);) {
      const int64_t piece = task / bands, band = task % bands, begin = piece * pieces.size;
      const int64_t first = channels * band / bands, width = channels * (band + 1) / bands - first;
      scanner.scan(view, first, width, begin, lesser(begin + pieces.size, rows),
                   &pieces.moments[piece * channels + first]);
    }
  });
  return pieces;
}

template <class Source>
Pieces pieces_of(const Context& context, const View& view, const Accumulation& into) {
  using T = SweptAs<Source>;
  if (into.factor() != 1) {
    return by_runs<Source, RealFor<Source>>(context, view, into.histogram, into.factor());
  }
  if constexpr (std::is_same_v<Source, T>) {
    if (has_columns(view)) return by_columns<T>(context, view, into.histogram);
  }
  return by_runs<Source, T>(context, view, into.histogram, 1);
}

void commit(Pieces pieces, const View& view, const Accumulation& into) {
  // Channel by channel in the inner loops, so that no merge waits for the one before it.
  const int64_t channels = view.channel.size;
  Moments* const each = pieces.moments.data();
  for (int64_t piece = 1; piece < pieces.count; ++piece) {
    for (int64_t c = 0; c < channels; ++c) each[c] = merged(each[c], each[piece * channels + c]);
  }
  const auto lock = lock_state(into.moments);
  for (int64_t c = 0; into.channels && c < channels; ++c) {
    into.channels[c] = merged(into.channels[c], repeated(each[c], view.repeats));
  }
  for (int64_t left = channels; left > 1; left -= left / 2) {
    for (int64_t c = 0; c < left / 2; ++c) each[c] = merged(each[c], each[left - 1 - c]);
  }
  into.commit(repeated(each[0], view.repeats));
}

// For a view without channels that is too small to share out: no tasks, no allocation.
template <class Source, class T>
Moments on_this_thread(const Context& context, const View& view, const Histogram& histogram,
                       float factor) {
  ThreadHistogram counts(histogram, view.repeats);
  Scanner<T> scanner(context.isa, counts, factor);
  scan<Source>(view, 0, 0, view.numel, scanner);
  return repeated(scanner.finish(), view.repeats);
}

bool is_small(const View& view) { return view.numel < 2 * kMinElementsPerThread; }

Moments moments_of_small(const Context& context, const View& view, const Accumulation& into) {
  Moments moments{};
  if (view.numel == 0 || into.paused()) return moments;
  visit_dtype(view.dtype, [&](auto element) {
    using Source = decltype(element);
    const float factor = into.factor();
    moments = factor != 1
                  ? on_this_thread<Source, RealFor<Source>>(context, view, into.histogram, factor)
                  : on_this_thread<Source, SweptAs<Source>>(context, view, into.histogram, 1);
  });
  return moments;
}

void commit(const Moments& moments, const Accumulation& into) {
  const auto lock = lock_state(into.moments);
  into.commit(moments);
}

}  // namespace

void accumulate(const Context& context, const View& view, const Accumulation& into) {
  if (view.numel == 0 || into.paused()) return;
  if (!into.channels && is_small(view)) return commit(moments_of_small(context, view, into), into);
  visit_dtype(view.dtype, [&](auto element) {
    commit(pieces_of<decltype(element)>(context, view, into), view, into);
  });
}

// Small tensors are shared out whole. All commit in order, so the thread count changes no result.
void accumulate_many(const Context& context, const std::vector<Observation>& observations) {
  const int64_t count = observations.size();
  if (count == 0) return;
  int64_t elements = 0;
  for (const Observation& each : observations) {
    elements += lesser(each.input.numel(), 2 * kMinElementsPerThread);
  }
  std::vector<std::optional<Moments>> of_small(count);
  const int64_t per_task = ceil_div<int64_t>(count, kMaxTasks / 4);
  run_tasks(context, ceil_div(count, per_task), elements, [&](TaskQueue& queue) {
    for (int64_t task; queue.take(task);) {
      for (int64_t i = task * per_task; i < lesser((task + 1) * per_task, count); ++i) {
        const View view = view_in_memory_order(observations[i].input);
        if (is_small(view)) of_small[i] = moments_of_small(context, view, observations[i].into);
      }
    }
  });
  for (int64_t i = 0; i < count; ++i) {
    const auto& [input, into] = observations[i];
    of_small[i] ? commit(*of_small[i], into)
                : accumulate(context, view_in_memory_order(input), into);
  }
}

void end_step(const SiteTable& table, int64_t every) {
  for (int64_t index = 0; index < table.count; ++index) {
    const auto lock = lock_state(&table.sites[index].running);
    hx::end_step(table, index, every);
  }
}

}  // namespace hx::cpu
