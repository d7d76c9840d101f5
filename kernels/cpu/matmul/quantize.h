// Quantises bf16 weights to int8 or int4: chooses their levels, scales and zero points.
//
// Every path does the same arithmetic, eight weights at a time, so that a model quantises to the
// same bits on any machine.
#pragma once

#include "matmul/args.h"
#include "runtime/rows.h"

namespace tokenmill::TM_PATH {

using Eight = float __attribute__((vector_size(32)));

struct Grid {
  float scale, zero;
};

// A group's weights, padded with zeros, which every grid holds exactly.
class WeightGroup {
 public:
  WeightGroup(const std::byte* source, int count, int bits)
      : count_(count), eights_(ceil_div(count, 8)), top_((1 << bits) - 1) {
    weights_[eights_ - 1] = Eight{};
    auto* words = reinterpret_cast<uint32_t*>(weights_);
    for (int i = 0; i < count; ++i)
      words[i] = uint32_t(load<Bf16>(source + i * sizeof(Bf16))) << 16;
  }

  // With few levels, clipping the extremes gives finer steps for the rest and a lower error.
  Grid best_grid() const {
    Eight lows{}, highs{}, poison{};
    for (int i = 0; i < eights_; ++i) {
      lows = weights_[i] < lows ? weights_[i] : lows;
      highs = weights_[i] > highs ? weights_[i] : highs;
      poison += weights_[i] * 0;
    }
    float low = 0, high = 0;
    for (int i = 0; i < 8; ++i) low = lesser(low, lows[i]), high = greater(high, highs[i]);
    if (total(poison) != 0) return {NAN, 0};
    const float range = greater(high - low, 1e-30f);
    Grid best{range / top_, rintf(-low / range * top_)};
    float least = INFINITY;
    for (int clipped = 0; top_ < 16 && clipped < 5; ++clipped) {
      const float scale = range / (top_ + 0.5f * clipped - 0.25f);
      const float middle = top_ / 2 - (high + low) / 2 / scale;
      Grid grid{scale, lesser(greater(rintf(middle), 0.f), top_)};
      if (const float error = refit(grid); error < least) least = error, best = grid;
    }
    return best;
  }

  void write(uint8_t* levels, Grid grid) const {
    using Words = int32_t __attribute__((vector_size(32)));
    Words all[kLargestGroup / 8];
    for (int i = 0; i < eights_; ++i) {
      Eight steps;
      round(steps, i, grid);
      all[i] = __builtin_convertvector(steps + grid.zero, Words);
    }
    for (int i = 0; i < count_; ++i) levels[i] = reinterpret_cast<const int32_t*>(all)[i];
  }

 private:
  static float total(const Eight& x) {
    return ((x[0] + x[4]) + (x[1] + x[5])) + ((x[2] + x[6]) + (x[3] + x[7]));
  }

  // Rounds each weight to a whole number of steps from zero. NaN goes to the lowest level.
  void round(Eight& steps, int i, Grid grid) const {
    constexpr float kRounder = 1.5f * (1 << 23);
    const Eight lowest = -grid.zero - Eight{}, highest = lowest + top_;
    steps = weights_[i] * (1 / grid.scale) + kRounder - kRounder;
    steps = steps > lowest ? steps : lowest;
    steps = steps < highest ? steps : highest;
  }

  // Fits the scale to the grid's levels by least squares. Returns the squared error, minus a
  // constant.
  float refit(Grid& grid) const {
    Eight products{}, squares{}, steps;
    for (int i = 0; i < eights_; ++i) {
      round(steps, i, grid);
      products += steps * weights_[i];
      squares += steps * steps;
    }
    const float product = total(products), square = total(squares);
    if (square > 0) grid.scale = product / square;
    return -product * grid.scale;
  }

  Eight weights_[kLargestGroup / 8];
  int count_, eights_;
  float top_;
};

inline void quantize(ThreadPool& pool, const Quantize& op, int rows) {
  const int groups = ceil_div(op.depth, op.group);
  for_each_row(pool, rows, 0, [&](size_t row, std::byte*) {
    for (int g = 0; g < groups; ++g) {
      const size_t at = row * op.depth + g * op.group;
      const WeightGroup group(op.source + at * sizeof(Bf16),
                              lesser(op.group, op.depth - g * op.group), op.bits);
      const Grid grid = group.best_grid();
      group.write(op.out.levels + at, grid);
      op.out.scales[row * groups + g] = grid.scale;
      op.out.zeros[row * groups + g] = grid.zero;
    }
  });
}

}  // namespace tokenmill::TM_PATH
