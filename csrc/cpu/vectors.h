// Compiler vector types, for the files that are compiled once per instruction set.
#pragma once

#define HX_INLINE inline __attribute__((always_inline))

namespace hx::cpu {
namespace {

constexpr int kPrefetchBytes = 2048;

template <class Element, int kBytes>
struct VectorOf {
  typedef Element type __attribute__((vector_size(kBytes)));
};

template <class Element, int kBytes>
using Vector = typename VectorOf<Element, kBytes>::type;

template <class V>
HX_INLINE V load(const void* from) {
  V vector;
  __builtin_memcpy(&vector, from, sizeof(V));
  return vector;
}

template <class V>
HX_INLINE void store(V vector, void* to) {
  __builtin_memcpy(to, &vector, sizeof(V));
}

template <class V>
HX_INLINE V smaller(V a, V b) {
  return a < b ? a : b;
}

template <class V>
HX_INLINE V larger(V a, V b) {
  return a > b ? a : b;
}

}  // namespace
}  // namespace hx::cpu
