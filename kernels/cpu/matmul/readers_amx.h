// Readers that turn a panel into bf16 for AMX, chunk by chunk: one each for plain bf16, bf16 packed
// to 12 bits, and int8.
//
// A reader's `next` calls take(pair, strip, weights) for all of a chunk, advances the prefetcher by
// one for each pair, and returns the number of pairs. `ahead` returns a prefetcher for the slice
// after the coming `chunks` chunks. If those are the panel's `last`, that is the start of the next
// panel.
#pragma once

#include "matmul/dot_int8_avx512_vnni.h"
#include "matmul/pack_12bit.h"
#include "matmul/tile_amx.h"

namespace tokenmill::TM_PATH {

// A strip's weights for a pair of inputs.
struct PairedWeights {
  TM_INLINE Vec even() const { return Vec(both << 16); }
  TM_INLINE Vec odd() const { return Vec(high_halves(both)); }
  TM_INLINE Pairs paired() const { return both; }

  Pairs both;
};

// A strip's weights for a pair of inputs, each in the high half of a float.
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

class Reader12Bit {
 public:
  Reader12Bit(const Matrix& matrix, int panel)
      : left_(matrix.column_words()),
        unpacker_(Panel12Bit(matrix.panel(panel), left_)),
        next_panel_(matrix.panel(panel + 1)) {}

  TM_INLINE Prefetcher ahead(int chunks, bool last, int work) const {
    const size_t bytes = chunks * kChunkPairs * kPairBytes12Bit, run = bytes / Prefetcher::kRuns;
    return {last ? next_panel_ : byte_offset(unpacker_.source(), bytes), run, run, work};
  }

  template <class Take>
  TM_INLINE int next(Prefetcher& prefetcher, Take take) {
    const int pairs = lesser(left_, kChunkPairs);
    for (int pair = 0; pair < pairs; ++pair) {
      prefetcher.advance(1);
      unpacker_.next_to([&](int strip, Pairs both)
                            TM_INLINED { take(pair, strip, PairedWeights{both}); });
    }
    left_ -= pairs;
    return pairs;
  }

 private:
  int left_;
  Unpacker unpacker_;
  const Pair* next_panel_;
};

// The base of the readers whose strips lie one after another.
class StripReader {
 public:
  StripReader(const Matrix& matrix, int panel)
      : from_(matrix.panel(panel)),
        next_panel_(matrix.panel(panel + 1)),
        strip_(size_t(matrix.column_words()) * kStrip) {}

 protected:
  TM_INLINE Prefetcher lines_ahead(int lines, bool last, int work) const {
    return {last ? next_panel_ : byte_offset(from_, lines * kLine), strip_ * sizeof(Pair),
            lines * kLine, work};
  }
  TM_INLINE Pairs line(int strip) const { return load<Pairs>(from_ + strip * strip_); }
  TM_INLINE void pass_line() { from_ += kStrip; }

 private:
  const Pair *from_, *next_panel_;
  size_t strip_;
};

class Bf16Reader : StripReader {
 public:
  Bf16Reader(const Matrix& matrix, int panel)
      : StripReader(matrix, panel), left_(matrix.column_words()) {}

  TM_INLINE Prefetcher ahead(int chunks, bool last, int work) const {
    return lines_ahead(chunks * kChunkPairs, last, work);
  }

  template <class Take>
  TM_INLINE int next(Prefetcher& prefetcher, Take take) {
    const int pairs = lesser(left_, kChunkPairs);
    for (int pair = 0; pair < pairs; ++pair, pass_line()) {
      prefetcher.advance(1);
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

// Dequantises int8 weights to bf16. Rounding to the nearest would take a third longer, so a weight
// is raised by about half of bf16's step and then truncated. Its error is at most 0.71 of a step,
// and zero if bf16 can hold it.
class Int8Reader : StripReader {
 public:
  Int8Reader(const Matrix& matrix, int panel)
      : StripReader(matrix, panel), group_(matrix.group), groups_left_(matrix.groups()) {}

  TM_INLINE Prefetcher ahead(int chunks, bool last, int work) const {
    return lines_ahead(chunks * kChunk / 4 + ceil_div(chunks * kChunk, group_), last, work);
  }

  template <class Take>
  TM_INLINE int next(Prefetcher& prefetcher, Take take) {
    // A group may end in the middle of a chunk.
    for (int half = 0; half < kChunkPairs; half += kChunkPairs / 2, left_in_group_ -= kChunk / 2) {
      if (left_in_group_ == 0 && !start_group()) return half;
      TM_UNROLL for (int pair = 0; pair < kChunkPairs / 2; pair += 2, pass_line()) {
        prefetcher.advance(2);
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
  static constexpr float kOrigin = 1.5f * (1 << 23);  // Floats near this value are 1 apart.

  TM_INLINE bool start_group() {
    if (groups_left_ == 0) return false;
    --groups_left_, left_in_group_ = group_;
    TM_UNROLL for (int strip = 0; strip < kStrips; ++strip) {
      // A denormal scale becomes zero, so that results do not depend on the denormal mode.
      const Pairs scale = (line(strip) & 0x7f800000) == 0 ? Pairs{} : line(strip) & ~kZeroBits;
      // Dropping two bits makes the scale's product with kOrigin exact. That product overflows for
      // scales from 2e31 up, and then no output is finite.
      scales_[strip] = Vec(Pairs(Vec(scale) * kRaise) & ~3u);
      offsets_[strip] = scales_[strip] * -kOrigin;
      starts_[strip] = Ints(splat(kOrigin)) - Ints(line(strip) & kZeroBits);
    }
    pass_line();
    return true;
  }

  TM_INLINE Vec widen(Pairs levels, int byte, int strip) const {
    // Computes kOrigin + level - zero. The dot product with a one-hot byte picks out the level.
    const Ints moved = add_products(starts_[strip], levels, Pairs{} + (1 << 8 * byte));
    return multiply_add(Vec(moved), scales_[strip], offsets_[strip]);
  }

  Vec scales_[kStrips] = {}, offsets_[kStrips] = {};
  Ints starts_[kStrips] = {};
  int group_, groups_left_, left_in_group_ = 0;
};

// Writes one chunk, padded with zeros, with its strips `Apart` tiles apart. Calls after(pair) once
// each pair is written.
template <int Apart, class Reader, class After>
TM_INLINE void write_amx_tiles(AmxTile* to, Reader& reader, Prefetcher& prefetcher, After after) {
  const int pairs = reader.next(prefetcher, [&](int pair, int strip, auto weights) TM_INLINED {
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
