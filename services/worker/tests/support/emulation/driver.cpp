// A CUDA driver that runs kernels on the host, with a fiber for each thread of a block.
//
// A warp runs as far as the next barrier before another starts, and the order of warps and lanes
// turns round with each launch, so a missing barrier shows as a wrong result.
#include <cuda.h>
#include <sanitizer/asan_interface.h>
#include <ucontext.h>

#include <cstdio>
#include <cstdlib>
#include <utility>

#include "kernels.inc"  // Includes the sources, and defines KERNELS.

#define UNCHECKED __attribute__((no_sanitize("address", "undefined"), noinline))

namespace {

struct Kernel {
  const char* name;
  void (*call)(void**);
  bool float16;
};

template <typename... Parameters>
void unpack(void (*kernel)(Parameters...), void** given) {
  [&]<size_t... I>(std::index_sequence<I...>) {
    kernel(*static_cast<Parameters*>(given[I])...);
  }(std::index_sequence_for<Parameters...>());
}

#define KERNEL(name, float16) {#name, [](void** given) { unpack(name, given); }, float16},
#define BOTH(name) KERNEL(name, false) KERNEL(name, true)
Kernel kernels[] = {KERNELS(BOTH)};

enum State { kAtShuffle, kAtBarrier, kDone };

struct Fiber {
  void* resume[5];
  bool made;
  State state;
  unsigned shuffles;
  unsigned long long given[2];
  alignas(64) char stack[96 << 10];  // With room for AddressSanitizer to write its report.
};

Fiber fibers[1024];
void* scheduler[5];
const Kernel* running;
void** parameters;
bool backwards, faulted;

UNCHECKED void jump(void** to) { __builtin_longjmp(to, 1); }

// swapcontext would make two system calls each time.
UNCHECKED void change(void** from, void** to) {
  if (!__builtin_setjmp(from)) jump(to);
}

UNCHECKED void stop(State state) {
  fibers[threadIdx.x].state = state;
  change(fibers[threadIdx.x].resume, scheduler);
}

UNCHECKED void live() {
  for (;; stop(kDone)) running->call(parameters);
}

UNCHECKED void make(Fiber& fiber) {
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack = {.ss_sp = fiber.stack, .ss_size = sizeof fiber.stack};
  makecontext(&context, live, 0);
  fiber.made = true;
  if (!__builtin_setjmp(scheduler)) setcontext(&context);
}

void fault(const char* what) {
  if (!faulted) std::fprintf(stderr, "%s: %s\n", running->name, what);
  faulted = true;
}

// Takes `count` groups of `size` threads one step each. All of them must stop at the same thing.
template <typename Step>
UNCHECKED State together(unsigned first, unsigned count, unsigned size, Step step) {
  State state = kDone;
  for (unsigned i = 0; i < count && !faulted; ++i) {
    const State reached = step(first + size * (backwards ? count - 1 - i : i));
    if (i && reached != state) fault("only some threads reach a barrier or a shuffle");
    state = reached;
  }
  return faulted ? kDone : state;
}

UNCHECKED State run_thread(unsigned thread) {
  threadIdx.x = thread;
  Fiber& fiber = fibers[thread];
  fiber.made ? change(scheduler, fiber.resume) : make(fiber);
  return fiber.state;
}

UNCHECKED State run_warp(unsigned first) {
  State state;
  while ((state = together(first, 32, 1, run_thread)) == kAtShuffle) continue;
  return state;
}

}  // namespace

void __syncthreads() { stop(kAtBarrier); }

UNCHECKED unsigned long long exchange(unsigned long long bits, unsigned lane) {
  Fiber& own = fibers[threadIdx.x];
  const unsigned slot = own.shuffles++ % 2;  // A lane can be one shuffle ahead of its reader.
  own.given[slot] = bits;
  stop(kAtShuffle);
  return fibers[threadIdx.x / 32 * 32 + lane].given[slot];
}

extern "C" {

// It is loaded into a running Python, and a report has to fail one test rather than end them all.
const char* __asan_default_options() {
  return "verify_asan_link_order=0:detect_leaks=0:halt_on_error=0:suppress_equal_pcs=0:"
         "handle_segv=0:handle_sigbus=0:handle_sigfpe=0:use_sigaltstack=0:symbolize=0:"
         "malloc_context_size=0:redzone=256:quarantine_size_mb=32:print_legend=0";
}

void __asan_on_error() { fault("an access outside its tensors"); }
void __ubsan_handle_type_mismatch_v1(void*, void*) { fault("a misaligned access"); }
void __ubsan_handle_out_of_bounds(void*, void*) { fault("an index outside an array"); }

CUresult cuInit(unsigned) { return CUDA_SUCCESS; }

CUresult cuDeviceGetCount(int* count) {
  *count = 1;
  return CUDA_SUCCESS;
}

// The image is the name of the type that `Half` stands for.
CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  *module = reinterpret_cast<CUmodule>(&kernels[*static_cast<const char*>(image) == 'f']);
  return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  for (Kernel& kernel : kernels) {
    if (std::strcmp(kernel.name, name)) continue;
    if (kernel.float16 != reinterpret_cast<Kernel*>(module)->float16) continue;
    *function = reinterpret_cast<CUfunction>(&kernel);
    return CUDA_SUCCESS;
  }
  return CUDA_ERROR_NOT_FOUND;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** given,
                          void** extra) {
  gridDim.x = config->gridDimX;
  blockDim.x = config->blockDimX;
  const bool flat = config->gridDimY * config->gridDimZ * config->blockDimY * config->blockDimZ == 1;
  if (!flat || !gridDim.x || !blockDim.x || blockDim.x > 1024 || blockDim.x % 32 || extra) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  for (unsigned i = 0; i < config->numAttrs; ++i) {
    const CUlaunchAttribute& attribute = config->attrs[i];
    if (attribute.id != CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION ||
        attribute.value.programmaticStreamSerializationAllowed != 1) {
      return CUDA_ERROR_INVALID_VALUE;
    }
  }
  running = reinterpret_cast<Kernel*>(function);
  parameters = given;
  float16 = running->float16;
  backwards = !backwards;
  faulted = took_turn = false;
  for (blockIdx.x = 0; blockIdx.x < gridDim.x && !faulted; ++blockIdx.x) {
    while (together(0, blockDim.x / 32, 32, run_warp) != kDone) continue;
  }
  if (!took_turn) fault("it does not wait for the kernel before it");
  if (!faulted) return CUDA_SUCCESS;
  for (Fiber& fiber : fibers) fiber.made = fiber.shuffles = 0;
  return CUDA_ERROR_LAUNCH_FAILED;
}

// How cuda-bindings finds the functions above.
CUresult cuGetProcAddress(const char* name, void** found, int, cuuint64_t,
                          CUdriverProcAddressQueryResult*) {
  *found = nullptr;
  if (!std::strcmp(name, "cuModuleLoadData")) *found = (void*)cuModuleLoadData;
  if (!std::strcmp(name, "cuModuleGetFunction")) *found = (void*)cuModuleGetFunction;
  if (!std::strcmp(name, "cuLaunchKernelEx")) *found = (void*)cuLaunchKernelEx;
  return CUDA_SUCCESS;
}

}  // extern "C"
