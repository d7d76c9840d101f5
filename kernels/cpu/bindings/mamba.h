// Bindings for Mamba-2's selective scan, and for the norm that follows it when ranks share a group.
#pragma once

#include "bindings/states.h"

namespace tokenmill::bindings {

inline void selective_scan(Cpu& cpu, OutRows out, Rows in, StateArrays states, Rows weights,
                           int groups, int state_size, float min_time_step, float max_time_step) {
  const int heads = size(weights, 1), inner = size(out, 1);
  require(size(weights) == 3 && heads > 0 && groups > 0 && heads % groups == 0 && state_size > 0 &&
              inner > 0 && inner % heads == 0,
          "the heads are malformed");
  require(
      size(in) == size(out) && size(in, 1) == 2 * (inner + int64_t(groups) * state_size) + heads,
      "the widths do not fit the heads");
  require(0 <= min_time_step && min_time_step <= max_time_step, "the time steps have no range");
  const SelectiveScan op{.in = in.data(),
                         .out = out.data(),
                         .rates = weights.data(),
                         .time_biases = weights.data() + heads,
                         .skips = weights.data() + 2 * heads,
                         .width = size(in, 1),
                         .heads = heads,
                         .groups = groups,
                         .head_dim = inner / heads,
                         .state_size = state_size,
                         .min_time_step = min_time_step,
                         .max_time_step = max_time_step};
  const std::vector<size_t> pieces(heads, size_t(round_up(op.head_dim, kScanStrip)) * state_size);
  submit_recurrent(cpu, size(out), cpu.path->selective_scan, op, states, pieces);
}

template <class Means>
void require_group(const Means& means, const Rows& in, int group) {
  require(size(means) == size(in), "the shapes differ");
  require_below(&group, 1, size(means, 1), "the group is out of range");
}

inline void split_squares(Cpu& cpu, OutRows means, Rows in, int group, float factor) {
  require_group(means, in, group);
  const SplitSquares op{in.data(), means.data(), size(in, 1), group, size(means, 1), factor};
  cpu.submit(size(in), cpu.path->split_squares, op);
}

inline void split_norm(Cpu& cpu, OutRows out, Rows in, Rows means, Vector weight, int group,
                       float epsilon) {
  require_group(means, in, group);
  require_shape_of(out, in);
  require(size(weight) == size(in, 1), "the shapes differ");
  const SplitNorm op{in.data(),   out.data(), means.data(),   weight.data(),
                     size(in, 1), group,      size(means, 1), epsilon};
  cpu.submit(size(out), cpu.path->split_norm, op);
}

}  // namespace tokenmill::bindings
