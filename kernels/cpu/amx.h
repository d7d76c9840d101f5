// Intel's matrix unit: eight registers of 16 rows by 64 bytes, and products of two of them.
//
// A sum depends only on its own row and column, so spare ones may hold anything. An instruction
// sums a chunk's even products in order, and its odd ones, adds the two, and adds that to the sum.
// So the reduced axis is always cut into the same chunks.
#pragma once

#include <utility>

#include "tile.h"

namespace tokenmill::TM_PATH {

constexpr int kBlockRows = 16;
constexpr int kStrips = kPanel / kStrip;
constexpr int kChunkPairs = kChunk / 2;

// One chunk of one strip, which fills a register.
struct alignas(64) Square {
  Pair words[kChunkPairs][kStrip];
};

// While it lives, vector arithmetic takes denormals for zeros, as the unit always does.
class WithoutDenormals {
 public:
  WithoutDenormals() { set(saved_ | _MM_FLUSH_ZERO_ON | _MM_DENORMALS_ZERO_ON); }
  WithoutDenormals(const WithoutDenormals&) = delete;
  ~WithoutDenormals() { set(saved_); }

 private:
  static void set(unsigned mode) { asm volatile("ldmxcsr %0" ::"m"(mode) : "memory"); }

  const unsigned saved_ = _mm_getcsr();
};

// Holds the unit for a task. Other libraries configure it as they please between tasks.
class MatrixUnit {
 public:
  MatrixUnit() {
    static constexpr struct alignas(64) {
      uint8_t palette = 1, reserved[15] = {};
      uint16_t bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
      uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
    } kShapes;
    asm volatile("ldtilecfg %0" ::"m"(kShapes));
  }
  MatrixUnit(const MatrixUnit&) = delete;
  ~MatrixUnit() { asm volatile("tilerelease"); }
};

// GCC's own intrinsics do not tell it that they touch memory.
template <int To, bool Keep = true>
TM_INLINE void load_register(const void* from, size_t stride) {
  if constexpr (Keep) {
    asm volatile("tileloadd (%0,%1), %%tmm%c2" ::"r"(from), "r"(stride), "i"(To) : "memory");
  } else {
    asm volatile("tileloaddt1 (%0,%1), %%tmm%c2" ::"r"(from), "r"(stride), "i"(To) : "memory");
  }
}

template <int Sum, int Left, int Right>
TM_INLINE void multiply_registers() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(Sum), "i"(Left), "i"(Right));
}

template <int Sum>
TM_INLINE void clear_register() {
  asm volatile("tilezero %%tmm%c0" ::"i"(Sum));
}

template <int From>
TM_INLINE void store_register(void* to, size_t stride) {
  asm volatile("tilestored %%tmm%c2, (%0,%1)" ::"r"(to), "r"(stride), "i"(From) : "memory");
}

// Calls body.operator()<Index>() for each index below Count, as registers are named by constants.
template <int Count, class Body>
TM_INLINE void for_each_index(Body body) {
  [&]<int... Index>(std::integer_sequence<int, Index...>) TM_INLINED {
    (body.template operator()<Index>(), ...);
  }(std::make_integer_sequence<int, Count>());
}

// Sums for `Down` times kBlockRows rows and `Across` strips, in the first four registers.
template <int Down, int Across>
struct Block {
  static_assert(Down <= 2 && Down * Across <= 4);

  static TM_INLINE void clear() {
    for_each_index<Down * Across>([]<int Sum>() TM_INLINED { clear_register<Sum>(); });
  }

  // Strides of sums are in floats.
  static TM_INLINE void load(const float* sums, size_t stride) {
    for_each_index<Down * Across>([&]<int Sum>() TM_INLINED {
      load_register<Sum>(sums + place(Sum, stride), stride * sizeof(float));
    });
  }

  static TM_INLINE void store(float* sums, size_t stride) {
    for_each_index<Down * Across>([&]<int Sum>() TM_INLINED {
      store_register<Sum>(sums + place(Sum, stride), stride * sizeof(float));
    });
  }

  // Adds one chunk's products. right(strip) is a Square's address, and `stride` is in bytes. Unless
  // the squares are in the first-level cache, they stream past it and leave it to the left side.
  template <bool RightIsNear = false, class Right>
  static TM_INLINE void add(const void* left, size_t stride, Right right) {
    for_each_index<Down * Across>(
        [&]<int Sum>() TM_INLINED { add_to<Sum, RightIsNear>(left, stride, right); });
  }

  // One register's share of `add`, which relies on what those before it have loaded.
  template <int Sum, bool RightIsNear, class Right>
  static TM_INLINE void add_to(const void* left, size_t stride, Right right) {
    constexpr int kDown = Sum / Across, kAcross = Sum % Across;
    constexpr int kLeft = 4 + kDown, kRight = 4 + Down + kAcross % (4 - Down);
    if (kAcross == 0) load_register<kLeft>(beyond(left, kDown * kBlockRows * stride), stride);
    if (kDown == 0) load_register<kRight, RightIsNear>(right(kAcross), kLine);
    multiply_registers<Sum, kLeft, kRight>();
  }

 private:
  static constexpr size_t place(int sum, size_t stride) {
    return sum / Across * kBlockRows * stride + sum % Across * kStrip;
  }
};

}  // namespace tokenmill::TM_PATH
