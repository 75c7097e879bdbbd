#ifdef __x86_64__

#include <immintrin.h>

#include "cpu/sweep.h"
#include "cpu/target.h"

HX_BEGIN_TARGET("avx2,fma,f16c")

#include "cpu/sweep_impl.h"

namespace hx::cpu {
namespace {

struct Avx2 {
  static constexpr int kBytes = 32;

  static HX_INLINE bool is_zero(Vector<int64_t, kBytes> bits) {
    return _mm256_testz_si256((__m256i)bits, (__m256i)bits);
  }

  static HX_INLINE Vector<float, kBytes> widen(const Float16* from) {
    return _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from)));
  }
};

}  // namespace

constexpr InstructionSet kAvx2 = instruction_set<Avx2>("avx2");

}  // namespace hx::cpu

HX_END_TARGET()

#endif
