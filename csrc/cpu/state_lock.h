// Ops run without the GIL, so threads that share a model can reach one state together.
#pragma once

#include <cstdint>
#include <mutex>

namespace hx::cpu {

inline std::lock_guard<std::mutex> lock_state(const void* state) {
  constexpr uintptr_t kStripes = 61;
  static std::mutex stripes[kStripes];
  return std::lock_guard(stripes[reinterpret_cast<uintptr_t>(state) % kStripes]);
}

}  // namespace hx::cpu
