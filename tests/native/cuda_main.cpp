// Runs the CUDA kernels under the emulator:
//   cuda_main MULTIPROCESSORS forwards|backwards [SABOTAGED_FILE LINE]
#include <cstring>
#include <memory>

#include "cuda/kernels.h"
#include "emulator.h"
#include "harness.h"

namespace {

struct Kernels {
  hx::cuda::Context context;
  std::unique_ptr<hx::cuda::Workspace[]> workspaces{new hx::cuda::Workspace[harness::kMaxStreams]};

  explicit Kernels(int multiprocessors) : context{nullptr, multiprocessors} {
    for (int stream = 0; stream < harness::kMaxStreams; ++stream) {
      std::memset(&workspaces[stream], 0x5a, sizeof(hx::cuda::Workspace));
      workspaces[stream].tickets = {};
    }
  }

  void accumulate(const hx::View& view, const hx::Accumulation& into, int stream) const {
    hx::cuda::accumulate(context, view, into, &workspaces[stream]);
    check_tickets(stream);
  }

  void accumulate_many(const std::vector<hx::Observation>& observations) const {
    hx::cuda::accumulate_many(context, observations, &workspaces[0]);
    check_tickets(0);
  }

  void difference(const hx::PairedViews& views, hx::Difference* result) const {
    hx::cuda::difference(context, views, result, &workspaces[0]);
    check_tickets(0);
  }

  void check_tickets(int stream) const {
    const hx::cuda::Tickets zero{};
    if (std::memcmp(&workspaces[stream].tickets, &zero, sizeof(zero))) {
      emulator::fail("a ticket was left half counted");
    }
  }

  void end_step(const hx::SiteTable& table, int64_t every) const {
    hx::cuda::end_step(context, table, every);
  }

  void store(const hx::View& view, const hx::RingWrite& write) const {
    hx::cuda::store(context, view, write);
  }
};

}  // namespace

int main(int count, char** arguments) {
  emulator::settings.backwards = std::strcmp(arguments[2], "backwards") == 0;
  if (count == 5) {
    emulator::settings.sabotaged_file = arguments[3];
    emulator::settings.sabotaged_line = std::atoi(arguments[4]);
  }
  harness::serve(Kernels(std::atoi(arguments[1])));
}
