// Where a recurrent layer's states lie in the KV cache, and which ones each row reads and writes.
#pragma once

#include <cstddef>
#include <cstdint>

namespace tokenmill {

// What a row's entry holds in place of a state.
constexpr int32_t kNoState = -1, kPreviousRow = -2;
// How many states a row can write.
constexpr int kTargets = 2;

// A state is named by where its list of pages starts in `blocks`. It is cut into pieces of floats.
// A sequence may write the state that it read.
struct States {
  std::byte* memory;
  size_t page_bytes;
  const int64_t* pieces;   // [piece][2]: an entry in the list of pages, and an offset in bytes.
  const int32_t* sources;  // kPreviousRow for all but the first row of a sequence.
  const int32_t* targets[kTargets];
  const int32_t* blocks;

  // Returns null if the row starts from zeros, or from the previous row.
  [[gnu::always_inline]] const float* source(int row, int piece) const {
    return find(sources[row], piece);
  }

  // Returns null if there is nothing to write.
  [[gnu::always_inline]] float* target(int row, int which, int piece) const {
    return find(targets[which][row], piece);
  }

  [[gnu::always_inline]] float* find(int32_t state, int piece) const {
    if (state < 0) return nullptr;
    const size_t page = blocks[state + pieces[2 * piece]];
    return reinterpret_cast<float*>(memory + pieces[2 * piece + 1] + page * page_bytes);
  }
};

}  // namespace tokenmill
