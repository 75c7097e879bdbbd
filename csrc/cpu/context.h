// What a CPU kernel needs from its caller.
#pragma once

#include <cstdint>
#include <functional>

#include "cpu/sweep.h"

namespace hx::cpu {

using TaskRange = std::function<void(int64_t first, int64_t end)>;

struct Context {
  const InstructionSet& isa;
  // Splits [0, tasks) into ranges of about `grain` or more, and returns when all have run.
  void (*parallel_for)(int64_t tasks, int64_t grain, const TaskRange& run);
};

}  // namespace hx::cpu
