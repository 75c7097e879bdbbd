// Runs a grid on the CPU. Blocks run one after another, and a block's threads are fibers that take
// turns from barrier to barrier. TSan is told of no order but what barriers and fences give on a
// GPU, so it reports races between threads, between blocks and between launches on two OS threads.
#pragma once

#include <cstddef>
#include <functional>
#include <string>

namespace emulator {

struct dim3 {
  explicit dim3(unsigned x = 1, unsigned y = 1) : x(x), y(y) {}
  unsigned x, y;
};

struct Place {
  dim3 thread, block, grid;
  void* shared_memory;
};

// As a default argument, the line of the call.
struct Site {
  Site(const char* file = __builtin_FILE(), int line = __builtin_LINE()) : file(file), line(line) {}
  const char* file;
  int line;
};

struct Settings {
  bool backwards = false;  // The order in which blocks and threads get their turns.
  // The barrier or fence on this line does nothing, and an atomic there is a plain read and write.
  std::string sabotaged_file;
  int sabotaged_line = 0;
};

inline Settings settings;

void launch(const std::function<void()>& kernel, dim3 grid, int threads, size_t shared_bytes);

// For the threads of a kernel.
Place place();
bool barrier(bool vote, Site site);
void fence(Site site);
void before_atomic(void* address);
bool is_sabotaged(Site site);
[[noreturn]] void fail(const char* reason);

}  // namespace emulator
