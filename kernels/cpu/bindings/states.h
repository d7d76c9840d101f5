// What the bindings of recurrent layers share. The states' indices are checked at every replay.
#pragma once

#include "bindings/cpu.h"
#include "recurrent/states_args.h"

namespace tokenmill::bindings {

// The cache, the bytes in a page, each piece's entry and offset, three tables, and the blocks.
using StateArrays = std::tuple<Array<uint8_t, 1>, int64_t, Array<const int64_t, 2>,
                               Array<const int32_t, 2>, Indices>;

class StateBounds {
 public:
  StateBounds(const StateArrays& arrays, const std::vector<size_t>& piece_floats) {
    const auto& [memory, page_bytes, pieces, tables, blocks] = arrays;
    require(pieces.shape(0) == piece_floats.size() && size(pieces, 1) == 2,
            "the state has the wrong number of pieces");
    require(page_bytes > 0 && page_bytes % sizeof(float) == 0 &&
                reinterpret_cast<uintptr_t>(memory.data()) % sizeof(float) == 0,
            "the cache's pages are not aligned");
    blocks_ = size(blocks);
    for (size_t piece = 0; piece < piece_floats.size(); ++piece) {
      const int64_t entry = pieces(piece, 0), offset = pieces(piece, 1);
      const int64_t room = int64_t(memory.shape(0) - piece_floats[piece] * sizeof(float));
      require(entry >= 0 && entry < INT32_MAX && offset >= 0 && offset <= room,
              "a piece is outside the cache");
      require(offset % sizeof(float) == 0, "a piece is not aligned");
      const int64_t pages = (room - offset) / page_bytes + 1;
      if (entries_.empty() || entries_.back().number != entry) entries_.push_back({entry, pages});
      entries_.back().pages = std::min(entries_.back().pages, pages);
    }
  }

  void check(const States& states, int rows) const {
    require(states.sources[0] != kPreviousRow, "the first row has no previous row");
    for (int row = 0; row < rows; ++row) {
      if (states.sources[row] != kPreviousRow) check_state(states, states.sources[row]);
      for (const int32_t* targets : states.targets) check_state(states, targets[row]);
    }
  }

 private:
  // An entry in a state's list of pages, and the limit on the page that it may name.
  struct Entry {
    int64_t number, pages;
  };

  void check_state(const States& states, int32_t state) const {
    if (state == kNoState) return;
    for (const auto [number, pages] : entries_) {
      require(state >= 0 && state + number < blocks_, "a state's list of pages is out of range");
      require_below(states.blocks + state + number, 1, pages, "a state is outside the cache");
    }
  }

  std::vector<Entry> entries_;
  int blocks_;
};

// Sets `op.states`, whose pieces must have room for `piece_floats`, and submits the kernel.
template <class Op>
void submit_recurrent(Cpu& cpu, int rows, void (*kernel)(ThreadPool&, const Op&, int), Op op,
                      const StateArrays& arrays, const std::vector<size_t>& piece_floats) {
  const auto& [memory, page_bytes, pieces, tables, blocks] = arrays;
  require(size(tables) == 1 + kTargets && size(tables, 1) == rows,
          "each row needs a state to read and two to write");
  require(int64_t(rows) * piece_floats.size() <= INT32_MAX / 2, "there are too many rows");
  op.states = {.memory = reinterpret_cast<std::byte*>(memory.data()),
               .page_bytes = size_t(page_bytes),
               .pieces = pieces.data(),
               .sources = tables.data(),
               .targets = {tables.data() + rows, tables.data() + 2 * rows},
               .blocks = blocks.data()};
  const StateBounds bounds(arrays, piece_floats);
  cpu.submit(rows, [kernel, op, bounds, pool = cpu.pool.get()](int rows) {
    bounds.check(op.states, rows);
    kernel(*pool, op, rows);
  });
}

}  // namespace tokenmill::bindings
