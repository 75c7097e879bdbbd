#ifdef __aarch64__

#include <arm_neon.h>

#include "cpu/sweep.h"
#include "cpu/sweep_impl.h"

namespace hx::cpu {
namespace {

struct Neon : PortableIsa {
  static HX_INLINE Vector<float, kBytes> widen(const Float16* from) {
    return vcvt_f32_f16(load<float16x4_t>(from));
  }
};

}  // namespace

constexpr InstructionSet kNeon = instruction_set<Neon>("neon");

}  // namespace hx::cpu

#endif
