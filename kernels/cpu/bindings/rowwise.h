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

inline void head_norm(Cpu& cpu, OutRows out, Rows in, Rows weights, float epsilon) {
  const HeadNorm op{in.data(),     out.data(),       weights.data(), size(in, 1),
                    size(weights), size(weights, 1), epsilon};
  require_shape_of(out, in);
  require(weights.size() <= size_t(op.width), "the rows hold fewer heads than there are weights");
  cpu.submit(size(out), cpu.path->head_norm, op);
}

inline void pointwise(Cpu& cpu, OutRows out, Rows in, float factor, float cap,
                      std::optional<Rows> addend) {
  require_shape_of(out, in);
  if (addend) require_shape_of(out, *addend);
  const Pointwise op{in.data(), out.data(), data_or_null(addend), size(in, 1), factor, cap};
  cpu.submit(size(out), cpu.path->pointwise, op);
}

}  // namespace tokenmill::bindings
