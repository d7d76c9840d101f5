// All the inline PTX. It replaces the CUDA toolkit's headers, which NVRTC does not include.
#pragma once

// An activation, a weight or a cached value: bfloat16, or float16 when TM_FLOAT16 is 1.
struct Half {
  unsigned short bits;
};

__device__ inline float widen(Half x) {
#if TM_FLOAT16
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
  return wide;
#else
  return __uint_as_float(unsigned(x.bits) << 16);
#endif
}

__device__ inline Half narrow(float x) {
  Half half;
#if TM_FLOAT16
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half.bits) : "f"(x));
#else
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(half.bits) : "f"(x));
#endif
  return half;
}

// From sm_90 on, a kernel starts while the previous one is still running, so every kernel calls
// this before it touches memory. No pointer is __restrict__, because that would let loads move
// above the wait.
__device__ inline void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}
