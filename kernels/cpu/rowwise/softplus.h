// Softplus without the C library, whose last bit may differ between machines.
#pragma once

#include "isa/simd.h"

namespace tokenmill::TM_PATH {

// log(1 + exp(x)), which is max(x, 0) + 2 * atanh(e / (2 + e)) with e = exp(-|x|).
TM_INLINE Vec softplus(Vec x) {
  const Vec e = exp2(lesser(x, -x) * kLog2E), ratio = e / (2 + e), square = ratio * ratio;
  Vec series = splat(2.f / 15);
  for (float power : {13, 11, 9, 7, 5, 3, 1}) {
    series = multiply_add(series, square, splat(2 / power));
  }
  return multiply_add(series, ratio, greater(x, Vec{}));
}

}  // namespace tokenmill::TM_PATH
