// Squeezing a bf16 panel, and getting every bit back.
#pragma once

#include <algorithm>
#include <atomic>
#include <numeric>

#include "pool.h"
#include "simd.h"
#include "squeezed_panel.h"

namespace tokenmill::TM_PATH {

// Of each 16 bytes, makes weights of the first 8 or the last.
TM_INLINE Halves join(Bytes lows, Bytes highs, bool last) {
#if TM_LANES == 16
  const auto low = __m512i(lows), high = __m512i(highs);
  return Halves(last ? _mm512_unpackhi_epi8(low, high) : _mm512_unpacklo_epi8(low, high));
#else
  const auto low = __m256i(lows), high = __m256i(highs);
  return Halves(last ? _mm256_unpackhi_epi8(low, high) : _mm256_unpacklo_epi8(low, high));
#endif
}

// Bytes in the order that `join` takes them in.
TM_INLINE Bytes narrow(Halves first, Halves last) {
#if TM_LANES == 16
  return Bytes(_mm512_packus_epi16(__m512i(first), __m512i(last)));
#else
  return Bytes(_mm256_packus_epi16(__m256i(first), __m256i(last)));
#endif
}

// Writes a squeezed panel's pairs out, in their order.
class Expander {
 public:
  explicit Expander(const Squeezed& panel)
      : from_(panel.pairs), patch_(panel.patches), last_patch_(panel.patches + panel.patch_count) {
    for (int i = 0; i < 4 * kLanes; ++i) highs_[i] = high_byte(i % 16, panel.base);
    find_patch();
  }

  const uint8_t* source() const { return from_; }

  TM_INLINE void next(Pair* to) {
    expand([&](int strip, size_t at, Halves weights) TM_INLINED {
      store(reinterpret_cast<float*>(to) + strip * kStrip + at / sizeof(Pair), Vec(weights));
    });
    for (; __builtin_expect(patched_pair_ == pair_, false); ++patch_, find_patch()) {
      const Patch patch{*patch_};
      reinterpret_cast<uint8_t*>(to)[2 * patch.place() + 1] = patch.high();
    }
    ++pair_;
  }

  // The same into registers, as take(which of the panel's vectors, weights).
  template <class Take>
  TM_INLINE void next_to(Take take) {
    if (__builtin_expect(patched_pair_ == pair_, false)) {
      alignas(64) Pair patched[kPanel];
      next(patched);
      TM_UNROLL for (int v = 0; v < kPanel / kLanes; ++v)
          take(v, load<Pairs>(patched + v * kLanes));
      return;
    }
    expand([&](int strip, size_t at, Halves weights)
               TM_INLINED { take((strip * kLine + at) / sizeof(Pairs), Pairs(weights)); });
    ++pair_;
  }

 private:
  // Calls take(strip, bytes into its line, weights) on a pair, before any patch.
  template <class Take>
  TM_INLINE void expand(Take take) {
    TM_UNROLL for (size_t at = 0; at < kLine; at += sizeof(Bytes)) {
      const Bytes codes = load<Bytes>(from_ + 2 * kLine + at);
      TM_UNROLL for (int half = 0; half < 2; ++half) {
        const Bytes lows = load<Bytes>(from_ + half * kLine + at);
        const Bytes highs = look_up(Bytes(Halves(codes) >> 4 * half) & 15);
        take(2 * half, at, join(lows, highs, false));
        take(2 * half + 1, at, join(lows, highs, true));
      }
    }
    from_ += kSqueezedPairBytes;
  }

  TM_INLINE Bytes look_up(Bytes codes) const {
#if TM_LANES == 16
    return Bytes(_mm512_shuffle_epi8(__m512i(highs_), __m512i(codes)));
#else
    return Bytes(_mm256_shuffle_epi8(__m256i(highs_), __m256i(codes)));
#endif
  }

  TM_INLINE void find_patch() { patched_pair_ = patch_ < last_patch_ ? Patch{*patch_}.pair() : -1; }

  Bytes highs_;
  const uint8_t* from_;
  const Pair *patch_, *last_patch_;
  int pair_ = 0, patched_pair_;
};

// The lowest of the eight high bytes that cover the most of a sample of the weights.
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

// Returns the bytes that a product will read. `scratch` is as large as the panel.
inline size_t squeeze_panel(Pair* panel, int pairs, std::byte* scratch) {
  const size_t plain_bytes = size_t(pairs) * kPanel * sizeof(Pair);
  if (pairs < Squeezed::kFewestPairs || pairs > Patch::kMostPairs || *panel == Squeezed::kMark)
    return plain_bytes;
  const uint8_t base = choose_base(panel, size_t(pairs) * kPanel);
  std::byte* to = scratch;
  auto* patches = reinterpret_cast<Pair*>(scratch + pairs * kSqueezedPairBytes);
  int count = 0;
  for (int pair = 0; pair < pairs; ++pair, to += kSqueezedPairBytes) {
    const auto line = [&](int strip) { return panel + (size_t(strip) * pairs + pair) * kStrip; };
    Bytes misses{};
    for (size_t at = 0; at < kLine; at += sizeof(Bytes)) {
      Halves codes{};
      TM_UNROLL for (int half = 0; half < 2; ++half) {
        const auto first = load<Halves>(line(2 * half) + at / sizeof(Pair));
        const auto last = load<Halves>(line(2 * half + 1) + at / sizeof(Pair));
        const Bytes lows = narrow(first & 0xff, last & 0xff), highs = narrow(first >> 8, last >> 8);
        const Bytes steps = (highs & 0x7f) - base;
        misses |= steps & 0xf8;
        codes |= (Halves(steps & 7) | Halves(highs & 0x80) >> 4) << 4 * half;
        std::memcpy(to + half * kLine + at, &lows, sizeof lows);
      }
      std::memcpy(to + 2 * kLine + at, &codes, sizeof codes);
    }
    if (!any(misses)) continue;
    for (int place = 0; place < 2 * kPanel; ++place) {
      const int high =
          line(place / (2 * kStrip))[place / 2 % kStrip] >> (place % 2 * 16 + 8) & 0xff;
      if (uint8_t((high & 0x7f) - base) < 8) continue;
      if (count == Squeezed::most_patches(pairs)) return plain_bytes;
      patches[count++] = Patch::of(pair, place, high).word;
    }
  }
  panel[0] = Squeezed::kMark, panel[1] = base, panel[2] = count;
  std::copy_n(patches, count, panel + Squeezed::kHeadWords);
  const size_t head_bytes = Squeezed::head_bytes(count), body_bytes = pairs * kSqueezedPairBytes;
  std::memcpy(reinterpret_cast<std::byte*>(panel) + head_bytes, scratch, body_bytes);
  return head_bytes + body_bytes;
}

inline size_t squeeze(Pool& pool, Pair* packed, int pairs, int panels) {
  const size_t panel_words = size_t(pairs) * kPanel;
  std::atomic<size_t> bytes = 0;
  pool.run(panels, panel_words * sizeof(Pair), [&](int panel, std::byte* scratch) {
    bytes += squeeze_panel(packed + panel * panel_words, pairs, scratch);
  });
  return bytes;
}

}  // namespace tokenmill::TM_PATH
