// The layout of a bf16 panel that has been squeezed, in place, to 12 bits for each weight.
//
// A weight's high byte is its sign and most of its exponent, and nearly all of a panel's lie within
// eight steps of some base. So four bits stand for it, and the few others are patched afterwards.
// The panel holds kMark, the base, the number of patches, the patches in order, and from the next
// cache line on three lines for each pair of inputs: low bytes of strips 0 and 1, those of strips 2
// and 3, and the codes of the first line in low nibbles and of the second in high ones. Within a
// line, the two strips take turns at 8 bytes. The rest of the panel is never read.
#pragma once

#include "kernels.h"

namespace tokenmill {

constexpr size_t kSqueezedPairBytes = 3 * kLine;

constexpr uint8_t high_byte(int code, int base) { return (code & 8) << 4 | ((code & 7) + base); }

struct Patch {
  static constexpr int kMostPairs = 1 << 17;

  // `place` counts a pair's weights through the panel's columns.
  static constexpr Patch of(Pair pair, Pair place, Pair high) {
    return {pair << 15 | place << 8 | high};
  }
  constexpr int pair() const { return word >> 15; }
  constexpr int place() const { return word >> 8 & 127; }
  constexpr uint8_t high() const { return word; }

  Pair word;
};

struct Squeezed {
  static constexpr Pair kMark = 0xffa5ffc3;  // Two NaNs. `pack` starts no panel with them.
  static constexpr int kHeadWords = 3;

  static constexpr int kFewestPairs = 16;  // Enough to leave room for the head.

  static constexpr bool marks(const Matrix& matrix, int panel) {
    return matrix.format == Format::kBf16 && matrix.column_words() >= kFewestPairs &&
           *matrix.panel(panel) == kMark;
  }
  // Each is a mispredicted branch. A panel that needs more, for its zeros say, stays plain.
  static constexpr int most_patches(int pairs) { return pairs / 2; }
  static constexpr size_t head_bytes(int patches) {
    return ceil_div(kHeadWords + patches, kStrip) * kLine;
  }

  // Whatever the panel holds, nothing here leads outside it.
  Squeezed(const Pair* panel, int pair_count)
      : base(panel[1] & 0x7f),
        patch_count(panel[2] <= Pair(most_patches(pair_count)) ? panel[2] : 0),
        patches(panel + kHeadWords),
        pairs(reinterpret_cast<const uint8_t*>(panel) + head_bytes(patch_count)) {}

  int base, patch_count;
  const Pair* patches;
  const uint8_t* pairs;
};

}  // namespace tokenmill
