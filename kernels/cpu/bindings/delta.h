// The binding for the gated delta rule.
#pragma once

#include "bindings/states.h"

namespace tokenmill::bindings {

inline void delta_rule(Cpu& cpu, OutRows out, Rows in, StateArrays states, Rows ba,
                       Array<const int32_t, 2> columns, Vector rates, Vector time_biases,
                       Vector gains, int key_dim, float epsilon) {
  const DeltaRule op{.in = in.data(),
                     .ba = ba.data(),
                     .out = out.data(),
                     .columns = reinterpret_cast<const DeltaColumns*>(columns.data()),
                     .rates = rates.data(),
                     .time_biases = time_biases.data(),
                     .gains = gains.data(),
                     .width = size(in, 1),
                     .heads = size(columns),
                     .key_dim = key_dim,
                     .value_dim = size(gains),
                     .epsilon = epsilon};
  require(op.heads > 0 && key_dim > 0 && op.value_dim > 0 && key_dim <= INT32_MAX / kLine &&
              columns.shape(1) * sizeof(int32_t) == sizeof(DeltaColumns) &&
              size(rates) == op.heads && size(time_biases) == op.heads,
          "the heads are malformed");
  require(size(in) == size(out) && size(ba) == size(out) && size(ba, 1) == 2 * op.heads &&
              size(out, 1) == int64_t(op.heads) * op.value_dim,
          "the widths do not fit the heads");
  const auto within = [](int64_t first, int count, int width) {
    require(first >= 0 && first + count <= width, "a head's input is outside its row");
  };
  for (int head = 0; head < op.heads; ++head) {
    const DeltaColumns& own = op.columns[head];
    for (int first : {own.query, own.key}) within(first, key_dim, op.width);
    for (int first : {own.value, own.gate}) within(first, op.value_dim, op.width);
    for (int first : {own.b, own.a}) within(first, 1, size(ba, 1));
  }
  const std::vector<size_t> pieces(op.heads, size_t(key_dim) * round_up(op.value_dim, kDeltaStrip));
  submit_recurrent(cpu, size(out), cpu.path->delta_rule, op, states, pieces);
}

}  // namespace tokenmill::bindings
