// Reading a panel as bf16, chunk after chunk, whether it is plain, squeezed or of 8-bit levels.
//
// A reader's `next` calls take(pair, strip, weights) through a chunk, advances the fetcher by one
// for each pair, and returns how many pairs there were. `ahead` gives a fetcher for what follows
// the next `chunks` chunks: as much again, of this panel or, after its `last`, of the next.
#pragma once

#include "amx.h"
#include "byte_products.h"
#include "fetcher.h"
#include "squeeze.h"

namespace tokenmill::TM_PATH {

// A strip's weights for a pair of inputs.
struct PairedWeights {
  TM_INLINE Vec even() const { return Vec(both << 16); }
  TM_INLINE Vec odd() const { return Vec(high_halves(both)); }
  TM_INLINE Pairs paired() const { return both; }

  Pairs both;
};

// The same, as the high halves of floats.
struct WideWeights {
  TM_INLINE Vec even() const { return Vec(high_halves(Pairs(first))); }
  TM_INLINE Vec odd() const { return Vec(high_halves(Pairs(second))); }
  TM_INLINE Pairs paired() const {
    const auto down = _mm512_set4_epi32(0x0f0e, 0x0b0a, 0x0706, 0x0302);
    return Pairs(
        _mm512_mask_shuffle_epi8(__m512i(second), 0x3333333333333333, __m512i(first), down));
  }

  Vec first, second;
};

class SqueezedReader {
 public:
  SqueezedReader(const Matrix& matrix, int panel)
      : left_(matrix.column_words()),
        expander_(Squeezed(matrix.panel(panel), left_)),
        next_panel_(matrix.panel(panel + 1)) {}

  TM_INLINE Fetcher ahead(int chunks, bool last, int work) const {
    const size_t bytes = chunks * kChunkPairs * kSqueezedPairBytes, run = bytes / Fetcher::kRuns;
    return {last ? next_panel_ : beyond(expander_.source(), bytes), run, run, work};
  }

  template <class Take>
  TM_INLINE int next(Fetcher& fetcher, Take take) {
    const int pairs = lesser(left_, kChunkPairs);
    for (int pair = 0; pair < pairs; ++pair) {
      fetcher.advance(1);
      expander_.next_to([&](int strip, Pairs both)
                            TM_INLINED { take(pair, strip, PairedWeights{both}); });
    }
    left_ -= pairs;
    return pairs;
  }

 private:
  int left_;
  Expander expander_;
  const Pair* next_panel_;
};

// A panel whose strips lie one after another.
class StripReader {
 public:
  StripReader(const Matrix& matrix, int panel)
      : from_(matrix.panel(panel)),
        next_panel_(matrix.panel(panel + 1)),
        strip_(size_t(matrix.column_words()) * kStrip) {}

 protected:
  TM_INLINE Fetcher lines_ahead(int lines, bool last, int work) const {
    return {last ? next_panel_ : beyond(from_, lines * kLine), strip_ * sizeof(Pair), lines * kLine,
            work};
  }
  TM_INLINE Pairs line(int strip) const { return load<Pairs>(from_ + strip * strip_); }
  TM_INLINE void pass_line() { from_ += kStrip; }

 private:
  const Pair *from_, *next_panel_;
  size_t strip_;
};

class PlainReader : StripReader {
 public:
  PlainReader(const Matrix& matrix, int panel)
      : StripReader(matrix, panel), left_(matrix.column_words()) {}

  TM_INLINE Fetcher ahead(int chunks, bool last, int work) const {
    return lines_ahead(chunks * kChunkPairs, last, work);
  }

  template <class Take>
  TM_INLINE int next(Fetcher& fetcher, Take take) {
    const int pairs = lesser(left_, kChunkPairs);
    for (int pair = 0; pair < pairs; ++pair, pass_line()) {
      fetcher.advance(1);
      TM_UNROLL for (int strip = 0; strip < kStrips; ++strip) {
        take(pair, strip, PairedWeights{line(strip)});
      }
    }
    left_ -= pairs;
    return pairs;
  }

 private:
  int left_;
};

// Rounding to the nearest bf16 would take a third longer. So a weight is raised by about half of
// bf16's step and cut off: it ends within 0.71 of a step, and unchanged if bf16 can hold it.
class LevelReader : StripReader {
 public:
  LevelReader(const Matrix& matrix, int panel)
      : StripReader(matrix, panel), group_(matrix.group), groups_left_(matrix.groups()) {}

  TM_INLINE Fetcher ahead(int chunks, bool last, int work) const {
    return lines_ahead(chunks * kChunk / 4 + ceil_div(chunks * kChunk, group_), last, work);
  }

  template <class Take>
  TM_INLINE int next(Fetcher& fetcher, Take take) {
    // A group may end in the middle of a chunk.
    for (int half = 0; half < kChunkPairs; half += kChunkPairs / 2, left_in_group_ -= kChunk / 2) {
      if (left_in_group_ == 0 && !start_group()) return half;
      TM_UNROLL for (int pair = 0; pair < kChunkPairs / 2; pair += 2, pass_line()) {
        fetcher.advance(2);
        TM_UNROLL for (int strip = 0; strip < kStrips; ++strip) {
          const Pairs levels = line(strip);
          TM_UNROLL for (int byte = 0; byte < 2; ++byte) {
            take(half + pair + byte, strip,
                 WideWeights{widen(levels, byte, strip), widen(levels, byte + 2, strip)});
          }
        }
      }
    }
    return kChunkPairs;
  }

 private:
  static constexpr float kRaise = 1 + 0.7071f / 256;
  static constexpr float kOrigin = 1.5f * (1 << 23);  // Floats around it count in ones.

  TM_INLINE bool start_group() {
    if (groups_left_ == 0) return false;
    --groups_left_, left_in_group_ = group_;
    TM_UNROLL for (int strip = 0; strip < kStrips; ++strip) {
      // A denormal scale would count only where denormals are on.
      const Pairs scale = (line(strip) & 0x7f800000) == 0 ? Pairs{} : line(strip) & ~kZeroBits;
      // Two bits shorter, so that its product with the origin is exact. From a scale of 2e31 that
      // overflows, and no output is finite.
      scales_[strip] = Vec(Pairs(Vec(scale) * kRaise) & ~3u);
      offsets_[strip] = scales_[strip] * -kOrigin;
      starts_[strip] = Ints(splat(kOrigin)) - Ints(line(strip) & kZeroBits);
    }
    pass_line();
    return true;
  }

  TM_INLINE Vec widen(Pairs levels, int byte, int strip) const {
    // The origin plus the level less the zero, by a byte product that picks the level out.
    const Ints moved = add_products(starts_[strip], levels, Pairs{} + (1 << 8 * byte));
    return multiply_add(Vec(moved), scales_[strip], offsets_[strip]);
  }

  Vec scales_[kStrips] = {}, offsets_[kStrips] = {};
  Ints starts_[kStrips] = {};
  int group_, groups_left_, left_in_group_ = 0;
};

// Writes a chunk, padded with zeros, with strips `Apart` squares apart. Calls after(pair) for each.
template <int Apart, class Reader, class After>
TM_INLINE void write_squares(Square* to, Reader& reader, Fetcher& fetcher, After after) {
  const int pairs = reader.next(fetcher, [&](int pair, int strip, auto weights) TM_INLINED {
    store(reinterpret_cast<float*>(to[strip * Apart].words[pair]), Vec(weights.paired()));
    if (strip == kStrips - 1) after(pair);
  });
  for (int pair = pairs; pair < kChunkPairs; ++pair) {
    for (int strip = 0; strip < kStrips; ++strip)
      std::memset(to[strip * Apart].words[pair], 0, kLine);
    after(pair);
  }
}

}  // namespace tokenmill::TM_PATH
