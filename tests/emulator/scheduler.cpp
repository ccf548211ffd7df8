// Runs a kernel on the CPU with one fiber for each CUDA thread, and refuses what a GPU would.
//
// Blocks run one after another. Each warp runs as far as it can, to the next block barrier, before
// the next warp starts; and so does each lane, to the next shuffle. Forward and reverse order are
// thus the two extremes of timing, and a missing barrier changes the result in at least one.
// Shared memory starts as NaN.
#include <cuda_runtime.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <map>
#include <mutex>

#define EXPORT extern "C" __attribute__((visibility("default")))

dim3 threadIdx, blockIdx, blockDim;

namespace emulator {

void* shared;

namespace {

constexpr int kLanes = 32;
constexpr int kMaxThreads = 1024;
constexpr int kSharedWithoutOptIn = 48 * 1024;
constexpr size_t kStackBytes = 128 * 1024;

// Set and read from Python; see `Gpu` in __init__.py.
struct Gpu {
  int64_t reverse, architecture, shared_limit, devices;
  int64_t launches, last_device, last_stream;
  // If set, it takes each legal launch in place of the fibers; see tests/ptx.
  void (*divert)(const cudaLaunchConfig_t* config, const void* kernel, const void* arguments);
} gpu;

enum class State { kAtShuffle, kAtBarrier, kDone, kFailed };

struct Fiber {
  void* resume[5];  // a __builtin_setjmp buffer, which unlike swapcontext needs no system call
  char* stack;
  bool is_parked;  // between kernels, with nothing on its stack
  State state;
  Site site;
};

std::mutex one_launch;
std::map<std::pair<int, const void*>, int> allowed_shared;  // by device and kernel
Fiber fibers[kMaxThreads];
void* scheduler[5];
uint32_t given[kLanes], exchanged[kLanes];
struct {
  const void *kernel, *arguments;
  void (*invoke)(const void*, const void*);
} task;
thread_local int current_device;
thread_local char last_error[300];

template <class... Values>
cudaError_t fail(const char* format, Values... values) {
  snprintf(last_error, sizeof last_error, format, values...);
  return cudaErrorEmulated;
}

[[gnu::noinline]] void jump(void** target) { __builtin_longjmp(target, 1); }

[[gnu::noinline]] void switch_fibers(void** from, void** to) {
  if (!__builtin_setjmp(from)) jump(to);
}

void suspend(State state, Site site = {}) {
  Fiber& fiber = fibers[threadIdx.x];
  fiber.state = state;
  fiber.site = site;
  switch_fibers(fiber.resume, scheduler);
}

void fiber_main() {
  for (;;) {
    task.invoke(task.kernel, task.arguments);
    fibers[threadIdx.x].is_parked = true;
    suspend(State::kDone);
  }
}

// Starts a fiber afresh: on first use, or after a launch that failed halfway.
[[gnu::noinline]] void start(Fiber& fiber) {
  if (!fiber.stack) {
    const int flags = MAP_PRIVATE | MAP_ANONYMOUS;
    fiber.stack = static_cast<char*>(mmap(0, kStackBytes, PROT_READ | PROT_WRITE, flags, -1, 0));
    mprotect(fiber.stack, 4096, PROT_NONE);
  }
  ucontext_t context;
  getcontext(&context);
  // Staggered, or the tops of all stacks would compete for the same cache sets.
  context.uc_stack = {fiber.stack, 0, kStackBytes - (&fiber - fibers) % 64 * 320};
  makecontext(&context, fiber_main, 0);
  if (!__builtin_setjmp(scheduler)) setcontext(&context);
}

int in_order(int i, int count) { return gpu.reverse ? count - 1 - i : i; }

cudaError_t check_together(int first, int other) {
  const Fiber &a = fibers[first], &b = fibers[other];
  const bool same_site = a.site.line == b.site.line &&
                         (a.site.file == b.site.file || !strcmp(a.site.file, b.site.file));
  if (a.state == b.state && same_site) return cudaSuccess;
  const auto file = [](const Fiber& f) {
    return f.state == State::kDone ? "its end" : f.site.file;
  };
  const auto line = [](const Fiber& f) { return f.state == State::kDone ? 0 : f.site.line; };
  return fail("divergent barrier: thread %d is at %s:%d, and thread %d at %s:%d", first, file(a),
              line(a), other, file(b), line(b));
}

// Runs a warp until it reaches a block barrier or its end.
cudaError_t run_warp(int first, bool is_new) {
  do {
    for (int i = 0; i < kLanes; ++i) {
      threadIdx.x = first + in_order(i, kLanes);
      Fiber& fiber = fibers[threadIdx.x];
      const bool must_start = is_new && !fiber.is_parked;
      fiber.is_parked = false;
      must_start ? start(fiber) : switch_fibers(scheduler, fiber.resume);
      if (fiber.state == State::kFailed) return cudaErrorEmulated;
    }
    is_new = false;
    for (int lane = 1; lane < kLanes; ++lane) {
      if (check_together(first, first + lane)) return cudaErrorEmulated;
    }
    memcpy(exchanged, given, sizeof given);
  } while (fibers[first].state == State::kAtShuffle);
  return cudaSuccess;
}

cudaError_t run_block() {
  const int warps = blockDim.x / kLanes;
  for (bool is_new = true; is_new || fibers[0].state != State::kDone; is_new = false) {
    for (int i = 0; i < warps; ++i) {
      if (run_warp(in_order(i, warps) * kLanes, is_new)) return cudaErrorEmulated;
    }
    for (int warp = 1; warp < warps; ++warp) {
      if (check_together(0, warp * kLanes)) return cudaErrorEmulated;
    }
  }
  return cudaSuccess;
}

cudaError_t check_launch(const cudaLaunchConfig_t& config, const void* kernel) {
  const dim3 grid = config.gridDim, block = config.blockDim;
  if (block.x < 1 || block.x > kMaxThreads) return fail("a block of %u threads", block.x);
  if (grid.x < 1 || grid.x > INT_MAX) return fail("a grid of %u blocks", grid.x);
  if (block.x % kLanes || block.y * block.z != 1 || grid.y * grid.z != 1) {
    return fail("%s", "only whole warps in one dimension are emulated");
  }
  const auto opted_in = allowed_shared.find({current_device, kernel});
  const int limit = opted_in == allowed_shared.end() ? kSharedWithoutOptIn : opted_in->second;
  if (config.dynamicSmemBytes > size_t(gpu.shared_limit)) {
    return fail("%zu bytes of shared memory are too many", config.dynamicSmemBytes);
  }
  if (config.dynamicSmemBytes <= size_t(limit)) return cudaSuccess;
  return fail("%zu bytes of shared memory, without opting in", config.dynamicSmemBytes);
}

}  // namespace

void wait_for_block(Site site) { suspend(State::kAtBarrier, site); }

void trap(Site site) {
  fail("a trap at %s:%d", site.file, site.line);
  suspend(State::kFailed);
}

int architecture() { return gpu.architecture; }

const uint32_t* exchange(unsigned mask, uint32_t bits, Site site) {
  if (mask != ~0u) {
    fail("only whole warps are emulated; got the mask %x", mask);
    suspend(State::kFailed);
  }
  given[threadIdx.x % kLanes] = bits;
  suspend(State::kAtShuffle, site);
  return exchanged;
}

cudaError_t allow_shared(const void* kernel, int bytes) {
  const std::lock_guard lock(one_launch);
  if (bytes > gpu.shared_limit) return fail("%d bytes of shared memory are too many", bytes);
  allowed_shared[{current_device, kernel}] = bytes;
  return cudaSuccess;
}

cudaError_t launch(const cudaLaunchConfig_t& config, const void* kernel, const void* arguments,
                   void (*invoke)(const void*, const void*)) {
  const std::lock_guard lock(one_launch);
  cudaError_t error = check_launch(config, kernel);
  if (error) return error;
  gpu.launches += 1;
  gpu.last_device = current_device;
  gpu.last_stream = reinterpret_cast<int64_t>(config.stream);
  if (gpu.divert) {
    gpu.divert(&config, kernel, arguments);
    return cudaSuccess;
  }
  task = {kernel, arguments, invoke};
  blockDim = config.blockDim;
  shared = malloc(config.dynamicSmemBytes);
  for (unsigned i = 0; i < config.gridDim.x && !error; ++i) {
    blockIdx.x = in_order(i, config.gridDim.x);
    memset(shared, 0xff, config.dynamicSmemBytes);
    error = run_block();
  }
  free(shared);
  return error;
}

EXPORT Gpu* emulated_gpu() { return &gpu; }

EXPORT void forget_opt_ins() {
  const std::lock_guard lock(one_launch);
  allowed_shared.clear();
}

// What -fsanitize=alignment calls for a misaligned access. Its data starts with a file and a line.
extern "C" void __ubsan_handle_type_mismatch_v1_abort(const Site* site, void* address) {
  fail("misaligned address %p at %s:%d", address, site->file, site->line);
  suspend(State::kFailed);
}

}  // namespace emulator

const char* cudaGetErrorString(cudaError_t) { return emulator::last_error; }

cudaError_t cudaGetDevice(int* device) {
  *device = emulator::current_device;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  if (device < 0 || device >= emulator::gpu.devices) return emulator::fail("no device %d", device);
  emulator::current_device = device;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr, int) {
  *value = emulator::gpu.shared_limit;
  return cudaSuccess;
}
