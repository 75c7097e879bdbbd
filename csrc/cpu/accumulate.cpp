#include "cpu/accumulate.h"

#include "cpu/scanner.h"
#include "cpu/state_lock.h"
#include "cpu/tally.h"
#include "cpu/tasks.h"

namespace hx::cpu {
namespace {

// Tasks depend on the size alone and merge in order, so the thread count changes no result.
constexpr int64_t kMinTaskBlocks = 2;

template <class Source, class T>
void scan(const View& view, int64_t begin, int64_t end, Scanner<T>& scanner) {
  const Axis inner = view.axes[0];
  for (int64_t index = begin; index < end;) {
    const int64_t count = lesser(inner.size - index % inner.size, end - index);
    scanner.add_run(static_cast<const Source*>(view.data) + view.offset_of(index), count,
                    inner.stride);
    index += count;
  }
}

template <class Source>
Moments moments_of(const Context& context, const View& view, const Histogram& histogram) {
  const int64_t task_size =
      kBlockElements * greater(kMinTaskBlocks, ceil_div(view.numel, kMaxTasks * kBlockElements));
  const int64_t tasks = ceil_div(view.numel, task_size);
  Moments parts[kMaxTasks];
  run_tasks(context, tasks, view.numel, [&](TaskQueue& queue) {
    Tally tally(histogram, view.repeats);
    Scanner<SweptAs<Source>> scanner(context.isa, tally);
    for (int64_t task; queue.take(task);) {
      scan<Source>(view, task * task_size, lesser((task + 1) * task_size, view.numel), scanner);
      parts[task] = scanner.finish();
    }
  });

  Moments whole{};
  for (int64_t task = 0; task < tasks; ++task) whole = merged(whole, parts[task]);
  return repeated(whole, view.repeats);
}

}  // namespace

void accumulate(const Context& context, const View& view, Moments& moments,
                const Histogram& histogram) {
  if (view.numel == 0) return;
  visit_dtype(view.dtype, [&](auto element) {
    const Moments added = moments_of<decltype(element)>(context, view, histogram);
    const auto lock = lock_state(&moments);
    moments = merged(moments, added);
  });
}

}  // namespace hx::cpu
