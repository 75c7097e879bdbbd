// The importable module. Loading it registers the ops; it holds build facts, switches and the
// way around the dispatcher.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <string>
#include <vector>

#include "backend.h"
#include "cuda/kernels.h"
#include "cuda_build.h"
#include "direct_call.h"

namespace {

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const auto* set : hx::cpu::supported_instruction_sets()) names.emplace_back(set->name);
  return names;
}

void use_instruction_set(const std::string& name) {
  for (const auto* set : hx::cpu::supported_instruction_sets()) {
    if (name == set->name) {
      hx::chosen_instruction_set = set;
      return;
    }
  }
  throw pybind11::value_error("this processor cannot run the '" + name + "' kernels");
}

}  // namespace

PYBIND11_MODULE(_C, module) {
  module.def("instruction_sets", instruction_sets, "Those this processor runs, fastest first.");
  module.def("use_instruction_set", use_instruction_set);
  module.def("direct_accumulate", hx::direct_accumulate);
  module.def("bound_accumulate", hx::bound_accumulate);
  module.def("direct_summarise", hx::direct_summarise);
#ifdef __clang__
  module.attr("compiler") = "clang " __clang_version__;
#else
  module.attr("compiler") = "gcc " __VERSION__;
#endif
  module.attr("torch_headers") = HX_TORCH_HEADERS;
  module.attr("has_cuda") = bool{HX_HAS_CUDA};
  module.attr("cuda_build") = HX_CUDA_BUILD;
  module.attr("workspace_words") = sizeof(hx::cuda::Workspace) / sizeof(int64_t);
  module.attr("ticket_words") = sizeof(hx::cuda::Tickets) / sizeof(int64_t);
}
