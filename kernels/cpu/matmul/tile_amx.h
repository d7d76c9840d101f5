// The AMX microkernel of linear layers and attention: a block of sums, held in tile registers.
#pragma once

#include <utility>

#include "isa/amx.h"
#include "matmul/tile_float.h"

namespace tokenmill::TM_PATH {

constexpr int kStrips = kPanel / kStrip;
constexpr int kChunkPairs = kChunk / 2;

// The contents of one tile register: a strip's weights for one chunk of inputs.
struct alignas(64) AmxTile {
  Pair words[kChunkPairs][kStrip];
};

// Calls body.operator()<Index>() for each index below Count. A loop would not do, because an
// instruction names its registers by constants.
template <int Count, class Body>
TM_INLINE void for_each_index(Body body) {
  [&]<int... Index>(std::integer_sequence<int, Index...>) TM_INLINED {
    (body.template operator()<Index>(), ...);
  }(std::make_integer_sequence<int, Count>());
}

// The sums of `Down` times kAmxRows rows and `Across` strips, in the first four tile registers.
template <int Down, int Across>
struct AmxSums {
  static_assert(Down <= 2 && Down * Across <= 4);

  static TM_INLINE void clear() {
    for_each_index<Down * Across>([]<int Sum>() TM_INLINED { clear_tile<Sum>(); });
  }

  // Strides of sums are in floats.
  static TM_INLINE void load(const float* sums, size_t stride) {
    for_each_index<Down * Across>([&]<int Sum>() TM_INLINED {
      load_tile<Sum>(sums + offset(Sum, stride), stride * sizeof(float));
    });
  }

  static TM_INLINE void store(float* sums, size_t stride) {
    for_each_index<Down * Across>([&]<int Sum>() TM_INLINED {
      store_tile<Sum>(sums + offset(Sum, stride), stride * sizeof(float));
    });
  }

  // Multiplies one chunk and adds it to the sums. right(strip) returns the address of a AmxTile,
  // and `stride` is in bytes. Unless `WeightsAreCached` says that the weights are in the
  // first-level cache, they bypass it and leave it to the inputs.
  template <bool WeightsAreCached = false, class Right>
  static TM_INLINE void add(const void* left, size_t stride, Right right) {
    for_each_index<Down * Across>(
        [&]<int Sum>() TM_INLINED { add_to<Sum, WeightsAreCached>(left, stride, right); });
  }

  // The part of `add` for one register of sums. It relies on what the earlier parts have loaded.
  template <int Sum, bool WeightsAreCached, class Right>
  static TM_INLINE void add_to(const void* left, size_t stride, Right right) {
    constexpr int kDown = Sum / Across, kAcross = Sum % Across;
    constexpr int kLeft = 4 + kDown, kRight = 4 + Down + kAcross % (4 - Down);
    if (kAcross == 0) load_tile<kLeft>(byte_offset(left, kDown * kAmxRows * stride), stride);
    if (kDown == 0) load_tile<kRight, WeightsAreCached>(right(kAcross), kLine);
    multiply_tiles<Sum, kLeft, kRight>();
  }

 private:
  static constexpr size_t offset(int sum, size_t stride) {
    return sum / Across * kAmxRows * stride + sum % Across * kStrip;
  }
};

}  // namespace tokenmill::TM_PATH
