// Compiled without TSan's instrumentation, since all fibers share this file's state.
#include "emulator.h"

#include <sys/mman.h>
#include <ucontext.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <vector>

// Null unless TSan is linked in.
extern "C" {
[[gnu::weak]] void* __tsan_get_current_fiber();
[[gnu::weak]] void* __tsan_create_fiber(unsigned flags);
[[gnu::weak]] void __tsan_destroy_fiber(void* fiber);
[[gnu::weak]] void __tsan_switch_to_fiber(void* fiber, unsigned flags);
[[gnu::weak]] void __tsan_acquire(void* token);
[[gnu::weak]] void __tsan_release(void* token);
}

namespace emulator {
namespace {

constexpr size_t kStackBytes = 64 * 1024;
constexpr int kMaxThreads = 256;
constexpr size_t kMaxSharedBytes = 48 * 1024;
constexpr unsigned kSwitchOrdersNothing = 1;
// TSan tells only 256 threads apart, so those of a block share identities. Their number is a prime,
// because threads that work together are mostly a power of two apart.
constexpr int kIdentities = 13;

struct Fiber {
  ucontext_t context;
  void* in_tsan = nullptr;
};

struct Thread : Fiber {
  Place place;
  bool finished = false;
  Site waits_at{nullptr, 0};
  bool fenced = false;  // Since its last barrier or atomic.
  void* last_atomic = nullptr;
};

struct Block {
  const std::function<void()>* kernel;
  Fiber scheduler;
  long phase = 0;
  bool votes[2] = {};
  long tokens[2];
  void* launch_token;
};

thread_local Block* block;
thread_local Thread* thread;

void release(void* token) {
  if (__tsan_release) __tsan_release(token);
}

void acquire(void* token) {
  if (__tsan_acquire) __tsan_acquire(token);
}

void pass(Fiber& from, Fiber& to) {
  if (to.in_tsan) __tsan_switch_to_fiber(to.in_tsan, kSwitchOrdersNothing);
  swapcontext(&from.context, &to.context);
}

void run_thread() {
  (*block->kernel)();
  thread->finished = true;
  release(block->launch_token);
  pass(*thread, block->scheduler);
}

void take_turns(std::vector<Thread>& threads) {
  for (const Thread& first = threads.front(); !first.finished; ++block->phase) {
    block->votes[block->phase % 2] = false;
    for (size_t turn = 0; turn < threads.size(); ++turn) {
      thread = &threads[settings.backwards ? threads.size() - 1 - turn : turn];
      pass(block->scheduler, *thread);
    }
    for (const Thread& each : threads) {
      const bool together = each.finished == first.finished &&
                            (each.finished || each.waits_at.line == first.waits_at.line);
      if (!together) fail("not all threads of a block reach the same barrier");
    }
  }
}

void run_block(Block& state, Place place, int count) {
  block = &state;
  block->scheduler.in_tsan = __tsan_get_current_fiber ? __tsan_get_current_fiber() : nullptr;
  // TSan needs a new mapping, of whose earlier users it remembers nothing. Reuse is much quicker.
  const bool fresh = block->scheduler.in_tsan;
  thread_local const std::unique_ptr<char[]> reused(new char[kMaxThreads * kStackBytes]);
  void* const stacks = fresh ? mmap(nullptr, count * kStackBytes, PROT_READ | PROT_WRITE,
                                    MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)
                             : reused.get();
  std::vector<Thread> threads(count);
  for (int i = 0; i < count; ++i) {
    Thread& each = threads[i];
    each.place = place;
    each.place.thread = dim3(i, 0);
    getcontext(&each.context);
    each.context.uc_stack = {static_cast<char*>(stacks) + i * kStackBytes, 0, kStackBytes};
    makecontext(&each.context, run_thread, 0);
    each.context.uc_stack = {};  // Or ASan would forget the stack's guards at every switch.
    if (!__tsan_create_fiber) continue;
    each.in_tsan = i < kIdentities ? __tsan_create_fiber(0) : threads[i % kIdentities].in_tsan;
  }
  take_turns(threads);
  for (int i = 0; i < kIdentities && i < count && __tsan_destroy_fiber; ++i) {
    __tsan_destroy_fiber(threads[i].in_tsan);
  }
  if (fresh) munmap(stacks, count * kStackBytes);
}

}  // namespace

void launch(const std::function<void()>& kernel, dim3 grid, int threads, size_t shared_bytes) {
  if (!grid.x || !grid.y || grid.y > 65535 || threads > kMaxThreads ||
      shared_bytes > kMaxSharedBytes) {
    fail("invalid launch configuration");
  }
  const unsigned count = grid.x * grid.y;
  std::vector<Block> blocks(count);
  // Of the exact size, for ASan, and full of rubbish, as on a GPU.
  std::vector<std::vector<char>> shared(count, std::vector<char>(shared_bytes, 0x5a));
  for (unsigned turn = 0; turn < count; ++turn) {
    const unsigned index = settings.backwards ? count - 1 - turn : turn;
    blocks[index].kernel = &kernel;
    blocks[index].launch_token = shared.data();
    const Place place{dim3(), dim3(index % grid.x, index / grid.x), grid, shared[index].data()};
    run_block(blocks[index], place, threads);
  }
  acquire(shared.data());
}

Place place() { return thread->place; }

bool barrier(bool vote, Site site) {
  if (is_sabotaged(site)) return vote;
  const int side = block->phase % 2;
  block->votes[side] |= vote;
  thread->waits_at = site;
  thread->fenced = false;
  thread->last_atomic = nullptr;
  release(&block->tokens[side]);
  pass(*thread, block->scheduler);
  acquire(&block->tokens[side]);
  return block->votes[side];
}

// A fence right after an atomic makes that an acquire. Any other makes the next one a release.
void fence(Site site) {
  if (is_sabotaged(site)) return;
  thread->fenced = !thread->last_atomic;
  if (thread->last_atomic) acquire(thread->last_atomic);
  thread->last_atomic = nullptr;
}

void before_atomic(void* address) {
  if (thread->fenced) release(address);
  thread->fenced = false;
  thread->last_atomic = address;
}

bool is_sabotaged(Site site) {
  return site.line == settings.sabotaged_line &&
         std::strstr(site.file, settings.sabotaged_file.c_str());
}

void fail(const char* reason) {
  std::fprintf(stderr, "emulator: %s\n", reason);
  std::abort();
}

}  // namespace emulator
