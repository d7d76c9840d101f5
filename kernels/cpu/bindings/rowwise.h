// Bindings for norms and elementwise functions.
#pragma once

#include "bindings/cpu.h"

namespace tokenmill::bindings {

inline void norm(Cpu& cpu, OutRows out, Rows in, Vector weight, std::optional<Vector> bias,
                 float epsilon) {
  const Norm op{in.data(), out.data(), weight.data(), data_or_null(bias), size(in, 1), epsilon};
  require_shape_of(out, in);
  require(size(weight) == op.width && (!bias || size(*bias) == op.width), "the shapes differ");
  cpu.submit(size(out), cpu.path->norm, op);
}

inline void head_norm(Cpu& cpu, OutRows out, Rows in, Rows weights, float epsilon, int gates) {
  const HeadNorm op{in.data(),     out.data(),       weights.data(), size(in, 1),
                    size(weights), size(weights, 1), epsilon,        gates};
  require_shape_of(out, in);
  require(gates >= 0 && gates <= op.heads, "there are more gates than heads");
  require(int64_t(op.heads + gates) * op.head_dim <= op.width,
          "the rows hold fewer heads than there are weights");
  cpu.submit(size(out), cpu.path->head_norm, op);
}

inline void require_queries_and_keys(const Rows& in, int queries, int keys) {
  require(queries > 0 && keys > 0 && int64_t(queries) + keys <= size(in, 1),
          "the rows do not hold that many queries and keys");
}

inline void qk_squares(Cpu& cpu, OutRows means, Rows in, int queries, int keys, float query_factor,
                       float key_factor) {
  require_queries_and_keys(in, queries, keys);
  require(size(means) == size(in) && size(means, 1) == 2, "each row needs two means");
  const QkSquares op{
      in.data(), means.data(), size(in, 1), {queries, keys}, {query_factor, key_factor}};
  cpu.submit(size(in), cpu.path->qk_squares, op);
}

inline void qk_norm(Cpu& cpu, OutRows out, Rows in, Rows means, Vector query_weight,
                    Vector key_weight, float epsilon) {
  require_shape_of(out, in);
  require_queries_and_keys(in, size(query_weight), size(key_weight));
  require(size(means) == size(in) && size(means, 1) == 2, "each row needs two means");
  const QkNorm op{.in = in.data(),
                  .out = out.data(),
                  .means = means.data(),
                  .weights = {query_weight.data(), key_weight.data()},
                  .width = size(in, 1),
                  .widths = {size(query_weight), size(key_weight)},
                  .epsilon = epsilon};
  cpu.submit(size(out), cpu.path->qk_norm, op);
}

inline void pointwise(Cpu& cpu, OutRows out, Rows in, float factor, float cap,
                      std::optional<Rows> addend, std::optional<Rows> multiplier) {
  require_shape_of(out, in);
  if (addend) require_shape_of(out, *addend);
  if (multiplier) require_shape_of(out, *multiplier);
  const Pointwise op{
      in.data(), out.data(), data_or_null(addend), data_or_null(multiplier), size(in, 1),
      factor,    cap};
  cpu.submit(size(out), cpu.path->pointwise, op);
}

}  // namespace tokenmill::bindings
