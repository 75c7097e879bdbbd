// What lets core/ compile for the host and for a GPU alike.
#pragma once

#include <cstring>

#ifdef __CUDACC__
#define HX_HOST_DEVICE __host__ __device__ inline
#else
#define HX_HOST_DEVICE inline
#endif

namespace hx {

template <class To, class From>
HX_HOST_DEVICE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

template <class T>
HX_HOST_DEVICE T lesser(T a, T b) {
  return a < b ? a : b;
}

template <class T>
HX_HOST_DEVICE T greater(T a, T b) {
  return a > b ? a : b;
}

template <class T>
HX_HOST_DEVICE T clamped(T value, T low, T high) {
  return lesser(greater(value, low), high);
}

template <class T>
HX_HOST_DEVICE T ceil_div(T a, T b) {
  return a / b + (a % b != 0);
}

}  // namespace hx
