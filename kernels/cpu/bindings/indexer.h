// The binding for the indexer of sparse attention.
#pragma once

#include "bindings/attention.h"

namespace tokenmill::bindings {

inline void pick_keys(Cpu& cpu, OutRows out, Rows queries, Rows keys, Rows weights,
                      LayerCache cache, Rows rotary, Indices positions, Indices tables,
                      Indices blocks, int block_size, bool interleaved, const std::string& format) {
  require(format == "bfloat16" || format == "float16", "the cache is not bfloat16 or float16");
  const int rows = size(out), heads = size(weights, 1), dim = size(keys, 1);
  const int rotary_dim = size(rotary, 1);
  require(heads > 0 && rotary_dim > 0 && rotary_dim % 2 == 0 && rotary_dim <= dim &&
              size(queries, 1) == int64_t(heads) * dim,
          "the widths do not fit the heads");
  require(size(out, 1) > 0, "a row must pick at least one key");
  require(size(rotary) <= 1 << 24, "a float cannot hold so many positions");
  require(size(queries) == rows && size(keys) == rows && size(weights) == rows,
          "the inputs differ in rows");
  require(size(positions) == rows && size(tables) == rows, "each row needs a position and a table");
  const Indexer op{.queries = queries.data(),
                   .keys = keys.data(),
                   .weights = weights.data(),
                   .picks = out.data(),
                   .cache = reinterpret_cast<uint16_t*>(cache.data()),
                   .block_stride = cache.stride(0) / sizeof(uint16_t),
                   .rotary = rotary.data(),
                   .positions = positions.data(),
                   .tables = tables.data(),
                   .blocks = blocks.data(),
                   .heads = heads,
                   .dim = dim,
                   .rotary_dim = rotary_dim,
                   .top = size(out, 1),
                   .block_size = block_size,
                   .interleaved = interleaved,
                   .format = to_format(format)};
  require(block_size > 0 && cache.shape(1) == sizeof(uint16_t) * block_size * op.token_values(),
          "the cache's blocks do not fit the heads");
  require_aligned_blocks(cache);
  cpu.submit(rows, [op, path = cpu.path, pool = cpu.pool.get(), max_positions = size(rotary),
                    entries = size(blocks), cache_blocks = size(cache)](int rows) {
    require_sequences(op, rows, max_positions, entries, cache_blocks);
    path->pick_keys(*pool, op, rows);
  });
}

}  // namespace tokenmill::bindings
