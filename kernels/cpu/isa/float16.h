// Scalar conversions between float and float16.
#pragma once

#include <bit>

#include "isa/scalars.h"

namespace tokenmill {

using F16 = uint16_t;

// Rounds to the nearest. Values from 65520 up become infinity.
constexpr F16 to_f16(float value) {
  const uint32_t bits = std::bit_cast<uint32_t>(value), sign = bits >> 16 & 0x8000;
  const float size = std::bit_cast<float>(bits & 0x7fffffff);
  if (!(size < 65520)) return sign | (size != size ? 0x7e00 : 0x7c00);
  // Floats just above a half are as far apart as float16's subnormals.
  if (size < 0x1p-14f) return sign | (std::bit_cast<uint32_t>(size + 0.5f) & 0x7ff);
  const uint32_t rebiased = std::bit_cast<uint32_t>(size) - (112 << 23);
  return sign | (rebiased + 0xfff + (rebiased >> 13 & 1)) >> 13;
}

constexpr bool is_finite(F16 bits) { return (bits & 0x7c00) != 0x7c00; }

constexpr float from_f16(F16 bits) {
  const uint32_t rest = bits & 0x7fff;
  const float size =
      rest < 0x400 ? rest * 0x1p-24f
                   : std::bit_cast<float>((rest << 13) + ((is_finite(bits) ? 112 : 224) << 23));
  return bits == rest ? size : -size;
}

}  // namespace tokenmill
