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

struct Kernels {
  hx::cpu::Context context;

  void accumulate(const hx::View& view, const hx::Accumulation& into, int) const {
    hx::cpu::accumulate(context, view, into);
  }

  void accumulate_many(const std::vector<hx::Observation>& observations) const {
    hx::cpu::accumulate_many(context, observations);
  }

  void difference(const hx::PairedViews& views, hx::Difference* result) const {
    hx::cpu::difference(context, views, result);
  }

  void end_step(const hx::SiteTable& table, int64_t every) const {
    hx::cpu::end_step(table, every);
  }

  void store(const hx::View& view, const hx::RingWrite& write) const {
    hx::cpu::store(context, view, write);
  }
};

}  // namespace

int main(int, char** arguments) {
  for (const auto* set : hx::cpu::supported_instruction_sets()) {
    if (std::strcmp(set->name, arguments[1]) == 0) harness::serve(Kernels{{*set, on_two_threads}});
  }
  return 2;
}
