// Scalar types and arithmetic that need no particular instruction set.
#pragma once

#include <cstddef>
#include <cstdint>

namespace tokenmill {

using Bf16 = uint16_t;
// Two bf16 values for consecutive inputs, the first in the low half. It is also the 32-bit word in
// which every packed layout is measured.
using Pair = uint32_t;

constexpr size_t kLine = 64;  // The bytes in a cache line.

constexpr int ceil_div(int value, int by) { return (value + by - 1) / by; }
constexpr int round_up(int value, int to) { return ceil_div(value, to) * to; }

}  // namespace tokenmill
