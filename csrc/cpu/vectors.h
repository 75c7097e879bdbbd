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

// Lane by lane: a vector whose address is taken would stay in memory through the loop before.
template <int kFirst, class V, int... kLane>
HX_INLINE auto lanes(V vector, std::integer_sequence<int, kLane...>) {
  return Vector<std::decay_t<decltype(vector[0])>, sizeof(V) / 2>{vector[kFirst + kLane]...};
}

template <int kWhich, class V>
HX_INLINE auto half(V vector) {
  constexpr int kLanes = sizeof(V) / sizeof(vector[0]) / 2;
  return lanes<kWhich * kLanes>(vector, std::make_integer_sequence<int, kLanes>{});
}

// Combines the lanes pairwise, so that few operations wait for each other.
template <class V, class Combine>
HX_INLINE auto reduced(V vector, Combine combine) {
  if constexpr (sizeof(V) == 2 * sizeof(vector[0])) {
    return combine(vector[0], vector[1]);
  } else {
    return reduced(combine(half<0>(vector), half<1>(vector)), combine);
  }
}

// Not lambdas, which would be compiled for the baseline instruction set.
struct Sum {
  template <class V>
  HX_INLINE V operator()(V a, V b) const {
    return a + b;
  }
};

struct Smallest {
  template <class V>
  HX_INLINE V operator()(V a, V b) const {
    return smaller(a, b);
  }
};

struct Largest {
  template <class V>
  HX_INLINE V operator()(V a, V b) const {
    return larger(a, b);
  }
};

// Adds 1 to the lanes of `counts` where a comparison holds.
template <class V, class Comparison>
HX_INLINE void count_where(Comparison holds, V& counts) {
  // Only with AVX-512 is a comparison a mask. Elsewhere it is a vector of -1 and 0.
  counts = sizeof(V) == 64 ? (holds ? counts + 1 : counts) : counts - (V)holds;
}

}  // namespace
}  // namespace hx::cpu
