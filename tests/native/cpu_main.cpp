// Runs the CPU kernels on the instruction set that the first argument names.
#include <cstring>
#include <thread>

#include "cpu/kernels.h"
#include "harness.h"

namespace {

void on_two_threads(int64_t tasks, int64_t, const hx::cpu::TaskRange& run) {
  std::thread other(run, tasks / 2, tasks);
  run(0, tasks / 2);
  other.join();
}

[[noreturn]] void serve(const hx::cpu::Context& context) {
  harness::serve([&](const auto&... arguments) { hx::cpu::accumulate(context, arguments...); },
                 [&](const auto&... arguments) { hx::cpu::store(context, arguments...); });
}

}  // namespace

int main(int, char** arguments) {
  for (const auto* set : hx::cpu::supported_instruction_sets()) {
    if (std::strcmp(set->name, arguments[1]) == 0) serve({*set, on_two_threads});
  }
  return 2;
}
