#include "cpu/sweep.h"
#include "cpu/sweep_impl.h"

#ifdef __x86_64__
#include <cpuid.h>
#endif

namespace hx::cpu {

constexpr InstructionSet kBaseline = instruction_set<PortableIsa>("baseline");

std::vector<const InstructionSet*> supported_instruction_sets() {
  std::vector<const InstructionSet*> sets;
#if defined(__x86_64__)
  __builtin_cpu_init();  // This may run before the runtime's own constructor.
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    sets.push_back(&kAvx512);
  }
  // Older clang has no __builtin_cpu_supports("f16c").
  unsigned eax, ebx, ecx, edx;
  const bool f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
  if (f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    sets.push_back(&kAvx2);
  }
#elif defined(__aarch64__)
  sets.push_back(&kNeon);
#endif
  sets.push_back(&kBaseline);
  return sets;
}

}  // namespace hx::cpu
