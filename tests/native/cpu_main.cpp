// Runs the CPU kernels on the instruction set that the first argument names.
#include <cstring>
#include <thread>

#include "cpu/accumulate.h"
#include "harness.h"

namespace {

void on_two_threads(int64_t tasks, int64_t, const hx::cpu::TaskRange& run) {
  std::thread other(run, tasks / 2, tasks);
  run(0, tasks / 2);
  other.join();
}

[[noreturn]] void serve(const hx::cpu::Context& context) {
  while (true) {
    const harness::Tensor input;
    const harness::Binning binning;
    std::vector<hx::Moments> moments(1);
    std::vector<int64_t> counters(binning.counters);
    hx::cpu::accumulate(context, input.view(), moments[0], binning.histogram(counters.data()));
    harness::write_array(moments);
    harness::write_array(counters);
  }
}

}  // namespace

int main(int, char** arguments) {
  for (const auto* set : hx::cpu::supported_instruction_sets()) {
    if (std::strcmp(set->name, arguments[1]) == 0) serve({*set, on_two_threads});
  }
  return 2;
}
