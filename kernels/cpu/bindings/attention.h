// Bindings for attention and the KV cache's memory. Block tables are checked at every replay.
#pragma once

#include "bindings/cpu.h"

namespace tokenmill::bindings {

inline void require_sequences(const Attention& op, int rows, int max_positions, int table_entries,
                              int cache_blocks) {
  require_below(op.positions, rows, max_positions, "a position is past the rotary table");
  require_below(op.tables, rows, table_entries, "a block table starts out of range");
  for (int row = 0; row < rows; ++row) {
    if (row + 1 < rows && op.tables[row + 1] == op.tables[row]) {
      require(op.positions[row + 1] == op.positions[row] + 1, "a sequence skips a position");
      continue;
    }
    const int used = op.positions[row] / op.block_size + 1;
    require(op.tables[row] + used <= table_entries, "a block table is too short");
    require_below(op.blocks + op.tables[row], used, cache_blocks, "a block is outside the cache");
  }
}

inline void attention(Cpu& cpu, OutRows out, Rows qkv, Array<Pair, 4> cache, Rows rotary,
                      Indices positions, Indices tables, Indices blocks, int head_dim, float scale,
                      float soft_cap, int window, const std::string& format) {
  require(format == "bfloat16" || format == "float16", "the cache is not bfloat16 or float16");
  const int rotary_dim = size(rotary, 1), kv_heads = size(cache, 2), rows = size(out);
  require(head_dim > 0 && head_dim % 2 == 0 && kv_heads > 0 && scale > 0 && rotary_dim % 2 == 0 &&
              rotary_dim <= head_dim && soft_cap >= 0 && window >= 0,
          "the head is malformed");
  const Attention op{.qkv = qkv.data(),
                     .out = out.data(),
                     .cache = cache.data(),
                     .rotary = rotary.data(),
                     .positions = positions.data(),
                     .tables = tables.data(),
                     .blocks = blocks.data(),
                     .heads = size(out, 1) / head_dim,
                     .kv_heads = kv_heads,
                     .head_dim = head_dim,
                     .rotary_dim = rotary_dim,
                     .block_size = size(cache, 1) * kPage,
                     .window = std::min(window ? window : INT32_MAX, size(rotary)),
                     .scale = scale,
                     .soft_cap = soft_cap,
                     .format = to_format(format)};
  require(op.heads > 0 && op.heads % kv_heads == 0 && size(out, 1) == op.heads * head_dim &&
              size(qkv, 1) == (op.heads + 2 * kv_heads) * head_dim,
          "the widths do not fit the heads");
  require(op.block_size > 0 && size(cache, 3) == round_up(head_dim, kStrip) * kPage,
          "the cache's pages do not fit the heads");
  require(size(qkv) == rows && size(positions) == rows && size(tables) == rows,
          "each row needs a position and a table");
  cpu.submit(rows, [op, path = cpu.path_for(op.format), pool = cpu.pool.get(),
                    max_positions = size(rotary), entries = size(blocks),
                    cache_blocks = size(cache)](int rows) {
    require_sequences(op, rows, max_positions, entries, cache_blocks);
    path->attention(*pool, op, rows);
  });
}

inline void touch(Cpu& cpu, const std::vector<Array<Pair, 4>>& caches, Indices blocks) {
  for (const auto& cache : caches) {
    require_below(blocks.data(), size(blocks), size(cache), "a block is outside the cache");
  }
  nb::gil_scoped_release released;
  cpu.pool->run(caches.size(), 0, [&](int task, std::byte*) {
    constexpr size_t kStride = 4096 / sizeof(Pair);  // No system has smaller pages.
    const volatile Pair nothing = 0;                 // Clang drops an `or` with a known zero.
    const auto& cache = caches[task];
    for (size_t i = 0; i < blocks.size(); ++i) {
      const size_t words = cache.size() / cache.shape(0);
      Pair* block = cache.data() + blocks(i) * words;
      // Only write: reading first would cause a second page fault, for the shared page of zeros.
      for (size_t at = 0; at < words; at += kStride) std::atomic_ref(block[at]) |= nothing;
    }
  });
}

}  // namespace tokenmill::bindings
