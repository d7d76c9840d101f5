// Intel AMX: eight tile registers of 16 rows by 64 bytes, and the matmul of two of them.
//
// A sum depends only on its own row and column, so unused rows and columns may hold anything. One
// instruction covers a chunk of 32 inputs. It sums the even products in order, then the odd ones,
// adds the two, and adds that to the sum. So the inputs must always be cut into the same chunks.
#pragma once

#include "isa/target.h"
#include "isa/x86.h"

namespace tokenmill::TM_PATH {

constexpr int kAmxRows = 16;

// While this object lives, vector arithmetic treats denormals as zeros, as AMX always does.
class WithoutDenormals {
 public:
  WithoutDenormals() { set(saved_ | _MM_FLUSH_ZERO_ON | _MM_DENORMALS_ZERO_ON); }
  WithoutDenormals(const WithoutDenormals&) = delete;
  ~WithoutDenormals() { set(saved_); }

 private:
  static void set(unsigned mode) { asm volatile("ldmxcsr %0" ::"m"(mode) : "memory"); }

  const unsigned saved_ = _mm_getcsr();
};

// Configures the tile registers for one task. Other libraries may reconfigure them between tasks.
class AmxScope {
 public:
  AmxScope() {
    static constexpr struct alignas(64) {
      uint8_t palette = 1, reserved[15] = {};
      uint16_t bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
      uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
    } kShapes;
    asm volatile("ldtilecfg %0" ::"m"(kShapes));
  }
  AmxScope(const AmxScope&) = delete;
  ~AmxScope() { asm volatile("tilerelease"); }
};

// These are inline assembly, because GCC's intrinsics do not declare that they touch memory.
// Without `Keep`, the load bypasses the first-level cache.
template <int To, bool Keep = true>
TM_INLINE void load_tile(const void* from, size_t stride) {
  if constexpr (Keep) {
    asm volatile("tileloadd (%0,%1), %%tmm%c2" ::"r"(from), "r"(stride), "i"(To) : "memory");
  } else {
    asm volatile("tileloaddt1 (%0,%1), %%tmm%c2" ::"r"(from), "r"(stride), "i"(To) : "memory");
  }
}

template <int Sum, int Left, int Right>
TM_INLINE void multiply_tiles() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(Sum), "i"(Left), "i"(Right));
}

template <int Sum>
TM_INLINE void clear_tile() {
  asm volatile("tilezero %%tmm%c0" ::"i"(Sum));
}

template <int From>
TM_INLINE void store_tile(void* to, size_t stride) {
  asm volatile("tilestored %%tmm%c2, (%0,%1)" ::"r"(to), "r"(stride), "i"(From) : "memory");
}

// A store that bypasses the caches. Other threads are sure to see it only after the fence.
TM_INLINE void store_non_temporal(float* to, __m512 value) { _mm512_stream_ps(to, value); }
TM_INLINE void fence_stores() { _mm_sfence(); }

}  // namespace tokenmill::TM_PATH
