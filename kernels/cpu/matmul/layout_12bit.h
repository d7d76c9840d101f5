// The layout of a bf16 panel that has been packed, in place, to 12 bits for each weight.
//
// A weight's high byte is its sign and most of its exponent. Apart from the sign, nearly all the
// high bytes of a panel are among eight consecutive values, which start at its base. So a 4-bit
// code stands for the high byte, and the few exceptions are listed as patches.
//
// The panel holds kMark, the base, the number of patches, and the patches in order. From the next
// cache line on, it has three lines for each pair of inputs:
// - the low bytes of strips 0 and 1, which alternate every 8 bytes;
// - the low bytes of strips 2 and 3, likewise;
// - the codes: those of the first line in the low nibbles, and of the second in the high ones.
// The rest of the panel is never read.
#pragma once

#include "matmul/layout.h"

namespace tokenmill {

constexpr size_t kPairBytes12Bit = 3 * kLine;

constexpr uint8_t high_byte(int code, int base) { return (code & 8) << 4 | ((code & 7) + base); }

struct Patch {
  static constexpr int kMostPairs = 1 << 17;

  // `index` is the weight's index among all the panel's weights for that pair, column by column.
  static constexpr Patch of(Pair pair, Pair index, Pair high) {
    return {pair << 15 | index << 8 | high};
  }
  constexpr int pair() const { return word >> 15; }
  constexpr int index() const { return word >> 8 & 127; }
  constexpr uint8_t high() const { return word; }

  Pair word;
};

struct Panel12Bit {
  static constexpr Pair kMark = 0xffa5ffc3;  // Two NaNs. `pack` never starts a panel with them.
  static constexpr int kHeaderWords = 3;

  static constexpr int kFewestPairs = 16;  // Enough to leave room for the header.

  static constexpr bool is_marked(const Matrix& matrix, int panel) {
    return matrix.format == Format::kBf16 && matrix.column_words() >= kFewestPairs &&
           *matrix.panel(panel) == kMark;
  }
  // Each patch costs a mispredicted branch. A panel that needs more, such as one with many zeros,
  // stays plain.
  static constexpr int most_patches(int pairs) { return pairs / 2; }
  static constexpr size_t header_bytes(int patches) {
    return ceil_div(kHeaderWords + patches, kStrip) * kLine;
  }

  // The pointers stay inside the panel, even if its header is corrupt.
  Panel12Bit(const Pair* panel, int pair_count)
      : base(panel[1] & 0x7f),
        patch_count(panel[2] <= Pair(most_patches(pair_count)) ? panel[2] : 0),
        patches(panel + kHeaderWords),
        pairs(reinterpret_cast<const uint8_t*>(panel) + header_bytes(patch_count)) {}

  int base, patch_count;
  const Pair* patches;
  const uint8_t* pairs;
};

}  // namespace tokenmill
