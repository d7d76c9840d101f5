// Prints how fast this many threads read memory, in GB/s, and multiply bf16, in GFLOP/s.
// Without a bf16 instruction, that is the rate of float32, into which bf16 has to be widened.
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>

#if defined(__AVX512F__)
#define BYTES 64
#elif defined(__AVX__)
#define BYTES 32
#else
#define BYTES 16
#endif

typedef float Floats __attribute__((vector_size(BYTES)));
typedef uint64_t Words __attribute__((vector_size(BYTES)));

#if defined(__AVX512BF16__)
#include <immintrin.h>
#define MULTIPLY_ADD(sum, x) _mm512_dpbf16_ps(sum, (__m512bh)x, (__m512bh)x)
#define MULTIPLIES (BYTES / 2)
#else
#define MULTIPLY_ADD(sum, x) (sum * x + x)
#define MULTIPLIES (BYTES / 4)
#endif

enum { kRounds = 9, kStreams = 4, kBytesAhead = 768, kSums = 12, kRepeats = 20 << 20 };
static const size_t kMemory = (size_t)1 << 30;
static size_t share;
static volatile float one = 1, sink;

static void* read_memory(void* start) {
  const size_t stream = share / BYTES / kStreams;
  Words seen = {0};
  for (const Words *at = start, *end = at + stream; at < end; ++at) {
    for (int i = 0; i < kStreams; ++i) {
      __builtin_prefetch((const char*)&at[i * stream] + kBytesAhead);
      seen |= at[i * stream];
    }
  }
  for (int i = 0; i < BYTES / 8; ++i) sink = seen[i];
  return NULL;
}

static void* multiply(void* unused) {
  Floats sums[kSums];
  const Floats x = one / 2 + (Floats){0};
  for (int i = 0; i < kSums; ++i) sums[i] = x * one;
  for (int repeat = 0; repeat < kRepeats; ++repeat) {
    for (int i = 0; i < kSums; ++i) sums[i] = MULTIPLY_ADD(sums[i], x);
  }
  Floats total = {0};
  for (int i = 0; i < kSums; ++i) total += sums[i];
  for (int i = 0; i < BYTES / 4; ++i) sink = total[i];
  return unused;
}

#if (defined(__AMX_BF16__) || defined(__AMXBF16__)) && defined(__linux__)
#include <sys/syscall.h>
#include <unistd.h>

enum { kTileRepeats = 1 << 20, kTileMultiplies = 16 * 16 * 32 };

static void* multiply_tiles(void* memory) {
  static const struct {
    uint8_t palette, reserved[15];
    uint16_t bytes[16];
    uint8_t rows[16];
  } shapes = {1, {0}, {64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16}};
  _tile_loadconfig(&shapes);
  _tile_loadd(4, memory, 64);
  _tile_loadd(5, memory, 64);
  for (int repeat = 0; repeat < kTileRepeats; ++repeat) {
    _tile_dpbf16ps(0, 4, 5);
    _tile_dpbf16ps(1, 4, 5);
    _tile_dpbf16ps(2, 4, 5);
    _tile_dpbf16ps(3, 4, 5);
  }
  _tile_release();
  return NULL;
}
#endif

static double least_seconds(void* (*work)(void*), char* memory, int count) {
  double least = 1e9;
  for (int round = 0; round < kRounds; ++round) {
    pthread_t threads[count];
    struct timespec start, end;
    clock_gettime(CLOCK_MONOTONIC, &start);
    for (int i = 0; i < count; ++i) pthread_create(&threads[i], NULL, work, memory + i * share);
    for (int i = 0; i < count; ++i) pthread_join(threads[i], NULL);
    clock_gettime(CLOCK_MONOTONIC, &end);
    const double seconds = end.tv_sec - start.tv_sec + (end.tv_nsec - start.tv_nsec) / 1e9;
    if (seconds < least) least = seconds;
  }
  return least;
}

int main(int count, char** arguments) {
  const int threads = count == 2 ? atoi(arguments[1]) : 1;
  char* memory = aligned_alloc(2 << 20, kMemory + (2 << 20));
  if (!memory || threads < 1) return 1;
#ifdef MADV_HUGEPAGE
  madvise(memory, kMemory, MADV_HUGEPAGE);
#endif
  memset(memory, 1, kMemory);
  // Streams that start a power of two apart would contend for the same memory banks.
  share = (kMemory / threads - 12345 * BYTES) / BYTES * BYTES;
  double flops = 2.0 * MULTIPLIES * kSums * kRepeats;
  void* (*arithmetic)(void*) = multiply;
#if (defined(__AMX_BF16__) || defined(__AMXBF16__)) && defined(__linux__)
  enum { kRequestPermission = 0x1023, kTileData = 18 };
  if (syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0) {
    flops = 2.0 * kTileMultiplies * 4 * kTileRepeats, arithmetic = multiply_tiles;
  }
#endif
  printf("%f ", threads * share / least_seconds(read_memory, memory, threads) / 1e9);
  printf("%f\n", threads * flops / least_seconds(arithmetic, memory, threads) / 1e9);
}
