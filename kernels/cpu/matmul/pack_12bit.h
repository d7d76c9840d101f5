// Packs a bf16 panel to 12 bits for each weight, and unpacks it without loss.
#pragma once

#include <algorithm>
#include <atomic>
#include <numeric>

#include "isa/simd.h"
#include "matmul/layout_12bit.h"
#include "runtime/thread_pool.h"

namespace tokenmill::TM_PATH {

// Unpacks a 12-bit panel, one pair of inputs after another.
class Unpacker {
 public:
  explicit Unpacker(const Panel12Bit& panel)
      : from_(panel.pairs), patch_(panel.patches), last_patch_(panel.patches + panel.patch_count) {
    for (int i = 0; i < 4 * kLanes; ++i) highs_[i] = high_byte(i % 16, panel.base);
    find_patch();
  }

  const uint8_t* source() const { return from_; }

  TM_INLINE void next(Pair* to) {
    unpack_pair([&](int strip, size_t at, Halves weights) TM_INLINED {
      store(reinterpret_cast<float*>(to) + strip * kStrip + at / sizeof(Pair), Vec(weights));
    });
    for (; __builtin_expect(patched_pair_ == pair_, false); ++patch_, find_patch()) {
      const Patch patch{*patch_};
      reinterpret_cast<uint8_t*>(to)[2 * patch.index() + 1] = patch.high();
    }
    ++pair_;
  }

  // Like `next`, but into registers: calls take(index of the vector in the panel, weights).
  template <class Take>
  TM_INLINE void next_to(Take take) {
    if (__builtin_expect(patched_pair_ == pair_, false)) {
      alignas(64) Pair patched[kPanel];
      next(patched);
      TM_UNROLL for (int v = 0; v < kPanel / kLanes; ++v)
          take(v, load<Pairs>(patched + v * kLanes));
      return;
    }
    unpack_pair([&](int strip, size_t at, Halves weights)
                    TM_INLINED { take((strip * kLine + at) / sizeof(Pairs), Pairs(weights)); });
    ++pair_;
  }

 private:
  // Calls take(strip, byte offset in its line, weights) for one pair, before patches are applied.
  template <class Take>
  TM_INLINE void unpack_pair(Take take) {
    TM_UNROLL for (size_t at = 0; at < kLine; at += sizeof(Bytes)) {
      const Bytes codes = load<Bytes>(from_ + 2 * kLine + at);
      TM_UNROLL for (int half = 0; half < 2; ++half) {
        const Bytes lows = load<Bytes>(from_ + half * kLine + at);
        const Bytes highs = shuffle_bytes(highs_, Bytes(Halves(codes) >> 4 * half) & 15);
        take(2 * half, at, interleave_bytes(lows, highs, false));
        take(2 * half + 1, at, interleave_bytes(lows, highs, true));
      }
    }
    from_ += kPairBytes12Bit;
  }

  TM_INLINE void find_patch() { patched_pair_ = patch_ < last_patch_ ? Patch{*patch_}.pair() : -1; }

  Bytes highs_;
  const uint8_t* from_;
  const Pair *patch_, *last_patch_;
  int pair_ = 0, patched_pair_;
};

// Finds the eight consecutive high bytes that cover the most of a sample of the weights, and
// returns the lowest.
inline uint8_t choose_base(const Pair* panel, size_t words) {
  int counts[128] = {};
  for (size_t i = 0; i < words; i += 13) ++counts[panel[i] >> 8 & 0x7f];
  int best = 0, most = 0;
  for (int base = 0; base <= 120; ++base) {
    const int covered = std::accumulate(counts + base, counts + base + 8, 0);
    if (covered > most) best = base, most = covered;
  }
  return best;
}

TM_INLINE bool any(Bytes bytes) {
  uint64_t words[kLanes / 2], all = 0;
  std::memcpy(words, &bytes, sizeof bytes);
  for (uint64_t word : words) all |= word;
  return all;
}

// Returns the bytes that a matmul will read. `scratch` is as large as the panel.
inline size_t pack_panel_to_12_bits(Pair* panel, int pairs, std::byte* scratch) {
  const size_t plain_bytes = size_t(pairs) * kPanel * sizeof(Pair);
  if (pairs < Panel12Bit::kFewestPairs || pairs > Patch::kMostPairs || *panel == Panel12Bit::kMark)
    return plain_bytes;
  const uint8_t base = choose_base(panel, size_t(pairs) * kPanel);
  std::byte* to = scratch;
  auto* patches = reinterpret_cast<Pair*>(scratch + pairs * kPairBytes12Bit);
  int count = 0;
  for (int pair = 0; pair < pairs; ++pair, to += kPairBytes12Bit) {
    const auto line = [&](int strip) { return panel + (size_t(strip) * pairs + pair) * kStrip; };
    Bytes misses{};
    for (size_t at = 0; at < kLine; at += sizeof(Bytes)) {
      Halves codes{};
      TM_UNROLL for (int half = 0; half < 2; ++half) {
        const auto first = load<Halves>(line(2 * half) + at / sizeof(Pair));
        const auto last = load<Halves>(line(2 * half + 1) + at / sizeof(Pair));
        const Bytes lows = narrow_to_bytes(first & 0xff, last & 0xff),
                    highs = narrow_to_bytes(first >> 8, last >> 8);
        const Bytes steps = (highs & 0x7f) - base;
        misses |= steps & 0xf8;
        codes |= (Halves(steps & 7) | Halves(highs & 0x80) >> 4) << 4 * half;
        std::memcpy(to + half * kLine + at, &lows, sizeof lows);
      }
      std::memcpy(to + 2 * kLine + at, &codes, sizeof codes);
    }
    if (!any(misses)) continue;
    for (int index = 0; index < 2 * kPanel; ++index) {
      const int high =
          line(index / (2 * kStrip))[index / 2 % kStrip] >> (index % 2 * 16 + 8) & 0xff;
      if (uint8_t((high & 0x7f) - base) < 8) continue;
      if (count == Panel12Bit::most_patches(pairs)) return plain_bytes;
      patches[count++] = Patch::of(pair, index, high).word;
    }
  }
  panel[0] = Panel12Bit::kMark, panel[1] = base, panel[2] = count;
  std::copy_n(patches, count, panel + Panel12Bit::kHeaderWords);
  const size_t header_bytes = Panel12Bit::header_bytes(count), body_bytes = pairs * kPairBytes12Bit;
  std::memcpy(reinterpret_cast<std::byte*>(panel) + header_bytes, scratch, body_bytes);
  return header_bytes + body_bytes;
}

inline size_t pack_to_12_bits(ThreadPool& pool, Pair* packed, int pairs, int panels) {
  const size_t panel_words = size_t(pairs) * kPanel;
  std::atomic<size_t> bytes = 0;
  pool.run(panels, panel_words * sizeof(Pair), [&](int panel, std::byte* scratch) {
    bytes += pack_panel_to_12_bits(packed + panel * panel_words, pairs, scratch);
  });
  return bytes;
}

}  // namespace tokenmill::TM_PATH
