#ifdef __x86_64__

#include <immintrin.h>

#include "cpu/sweep.h"
#include "cpu/target.h"

HX_BEGIN_TARGET("avx512f,avx512bw,avx512dq,avx512vl,fma")

#include "cpu/sweep_impl.h"

namespace hx::cpu {
namespace {

struct Avx512 {
  static constexpr int kBytes = 64;

  static HX_INLINE bool is_zero(Vector<int64_t, kBytes> bits) {
    return !_mm512_test_epi32_mask((__m512i)bits, (__m512i)bits);
  }

  static HX_INLINE Vector<float, kBytes> widen(const Float16* from) {
    return _mm512_maskz_cvtph_ps(0xffff,
                                 _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from)));
  }
};

}  // namespace

constexpr InstructionSet kAvx512 = instruction_set<Avx512>("avx512");

}  // namespace hx::cpu

HX_END_TARGET()

#endif
