// Shares a kernel's tasks among the threads of the caller's pool.
#pragma once

#include <atomic>
#include <cstdint>

#include "core/portable.h"
#include "cpu/context.h"

namespace hx::cpu {

constexpr int64_t kMaxTasks = 256;
// Less than this is done before another thread has woken.
constexpr int64_t kMinElementsPerThread = 32768;

// How many of `elements` make one task.
inline int64_t task_size(int64_t elements) {
  // Each task finds the settings that suit its data anew, so longer ones are better, once there are
  // enough to share out evenly.
  constexpr int64_t kMinBlocks = 2, kEnoughBlocks = 16, kEnoughTasks = 16;
  const int64_t blocks = ceil_div<int64_t>(elements, kBlockElements);
  const int64_t wanted = clamped(blocks / kEnoughTasks, kMinBlocks, kEnoughBlocks);
  return kBlockElements * greater(wanted, ceil_div(blocks, kMaxTasks));
}

// One thread's tasks. First come its own, which the op before probably left in its cache. Then it
// helps from the far end, so that a thread that wakes late or runs slowly holds nobody up.
class TaskQueue {
 public:
  TaskQueue(std::atomic<bool>* taken, int64_t tasks, int64_t first, int64_t end)
      : taken_(taken), own_(first), own_end_(end), others_(tasks) {}

  bool take(int64_t& task) {
    while (own_ < own_end_ || others_ > 0) {
      task = own_ < own_end_ ? own_++ : --others_;
      if (!taken_[task].load(std::memory_order_relaxed) && !taken_[task].exchange(true))
        return true;
    }
    return false;
  }

 private:
  std::atomic<bool>* const taken_;
  int64_t own_;
  const int64_t own_end_;
  int64_t others_;
};

// Calls `work(queue)` once per thread. `tasks` is at most kMaxTasks.
template <class Work>
void run_tasks(const Context& context, int64_t tasks, int64_t elements, const Work& work) {
  std::atomic<bool> taken[kMaxTasks] = {};
  const auto run = [&](int64_t first, int64_t end) {
    TaskQueue queue(taken, tasks, first, end);
    work(queue);
  };
  const int64_t most_threads = lesser(tasks, elements / kMinElementsPerThread);
  most_threads < 2 ? run(0, tasks) : context.parallel_for(tasks, tasks / most_threads, run);
}

}  // namespace hx::cpu
