#include <cstring>

#include "cpu/kernels.h"
#include "cpu/runs.h"
#include "cpu/tasks.h"

#ifdef __x86_64__
#include <emmintrin.h>
#endif

namespace hx::cpu {
namespace {

// A copy this large would push the model's own data out of the cache.
constexpr int64_t kMinBytesPastCache = 1 << 19;

// Writes that bypass the cache also spare reading the lines that they replace.
void copy_past_cache(const char* from, char* to, size_t bytes) {
#ifdef __x86_64__
  const size_t head = lesser(-reinterpret_cast<uintptr_t>(to) % 64, bytes);
  std::memcpy(to, from, head);
  for (from += head, to += head, bytes -= head; bytes >= 64; from += 64, to += 64, bytes -= 64) {
    for (int i = 0; i < 4; ++i) {
      _mm_stream_si128(reinterpret_cast<__m128i*>(to) + i,
                       _mm_loadu_si128(reinterpret_cast<const __m128i*>(from) + i));
    }
  }
  _mm_sfence();
#endif
  std::memcpy(to, from, bytes);
}

template <class T>
void copy_run(const T* from, int64_t count, int64_t stride, T* to, bool past_cache) {
  if (stride != 1) {
    for (int64_t i = 0; i < count; ++i) to[i] = from[i * stride];
  } else if (past_cache && count >= kBlockElements) {
    copy_past_cache(reinterpret_cast<const char*>(from), reinterpret_cast<char*>(to),
                    count * sizeof(T));
  } else {
    std::memcpy(to, from, count * sizeof(T));
  }
}

template <class T>
void cast_run(const T* from, int64_t count, int64_t stride, char* to, size_t to_bytes, Cast cast) {
  if (stride == 1) return cast(from, to, count);
  T packed[kBlockElements];
  for (int64_t done = 0; done < count; done += kBlockElements) {
    const int64_t taken = lesser<int64_t>(count - done, kBlockElements);
    copy_run(from + done * stride, taken, stride, packed, false);
    cast(packed, to + done * to_bytes, taken);
  }
}

template <class T>
void copy_view(const Context& context, const View& view, const RingWrite& write) {
  size_t to_bytes = 0;
  visit_dtype(write.dtype, [&](auto element) { to_bytes = sizeof(element); });
  char* const slot = static_cast<char*>(write.slots) + write.slot_offset() * to_bytes;
  const bool past_cache = view.numel * static_cast<int64_t>(to_bytes) >= kMinBytesPastCache;
  const int64_t size = task_size(view.numel), stride = view.axes[0].stride;

  run_tasks(context, ceil_div(view.numel, size), view.numel, [&](TaskQueue& queue) {
    for (int64_t task; queue.take(task);) {
      const int64_t begin = task * size;
      char* to = slot + begin * to_bytes;
      for_each_run(view, begin, lesser(begin + size, view.numel), [&](Offset at, int64_t count) {
        const T* from = static_cast<const T*>(view.data) + at.element;
        if (write.dtype == view.dtype) {
          copy_run(from, count, stride, reinterpret_cast<T*>(to), past_cache);
        } else if constexpr (std::is_same_v<SweptAs<T>, T>) {
          const Sweeps<T>& sweeps = context.isa;
          cast_run(from, count, stride, to, to_bytes,
                   sweeps.cast_to[static_cast<int>(write.dtype)]);
        }
        to += count * to_bytes;
      });
    }
  });
}

}  // namespace

void store(const Context& context, const View& view, const RingWrite& write) {
  if (view.numel) {
    visit_dtype(view.dtype,
                [&](auto element) { copy_view<decltype(element)>(context, view, write); });
  }
  write.cursor->position += write.advance;
}

}  // namespace hx::cpu
