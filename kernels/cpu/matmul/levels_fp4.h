// Turns E2M1 levels into the small unsigned integers that the integer dot products take.
#pragma once

#include <array>

#include "isa/simd.h"
#include "matmul/layout.h"

namespace tokenmill::TM_PATH {

// Each byte of `levels`, or each 16-bit half if the path has no byte shuffle, holds one level. With
// a shuffle, bytes that only pad a level must be cleared afterwards.
template <Format F>
TM_INLINE Pairs to_steps(Pairs levels) {
  if constexpr (F != Format::kE2M1) return levels;
#if defined(TM_HAS_BYTE_SHUFFLE)
  static constexpr auto kTable = [] {
    std::array<uint8_t, sizeof(Bytes)> table{};
    for (size_t i = 0; i < table.size(); ++i) table[i] = fp4_steps(i % 16);
    return table;
  }();
  return Pairs(shuffle_bytes(load<Bytes>(&kTable), Bytes(levels)));
#else
  const Halves size = Halves(levels) & 7, four = Halves{} + 4, six = Halves{} + 6;
  const Halves doubled = size + (greater(size, four) - four) + 2 * (greater(size, six) - six);
  return Pairs(Halves(levels) > 7 ? kFp4Zero - doubled : kFp4Zero + doubled);
#endif
}

}  // namespace tokenmill::TM_PATH
