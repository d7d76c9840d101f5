// Bindings for linear layers and experts.
#pragma once

#include "bindings/lora.h"
#include "bindings/packing.h"

namespace tokenmill::bindings {

inline Activation to_activation(const std::optional<std::string>& name) {
  if (!name) return Activation::kNone;
  require(name == "silu" || name == "gelu_tanh", "the activation is unknown");
  return name == "silu" ? Activation::kSilu : Activation::kGeluTanh;
}

inline Matrix to_matrix(const MatrixFields& fields, int inputs, int columns) {
  require(columns_of(fields) == round_up(columns, kPanel),
          "the packed matrix has another number of outputs");
  return to_matrix(fields, inputs);
}

inline const float* to_residual(const std::optional<Rows>& residual, const OutRows& out) {
  if (residual) require_shape_of(out, *residual, "the residual and the output differ in shape");
  return data_or_null(residual);
}

inline void linear(Cpu& cpu, OutRows out, Rows in, const MatrixFields& weight,
                   std::optional<Vector> bias, std::optional<Rows> residual,
                   const std::optional<std::string>& activation, bool gated,
                   const std::optional<LoraFields>& adapters) {
  const int inputs = size(in, 1), outputs = size(out, 1);
  require(size(out) == size(in), "the input and the output differ in rows");
  require(outputs > 0, "there are no outputs");
  require(!bias || size(*bias) == columns_of(weight),
          "the bias needs one value for each packed column");
  const Linear op{.in = in.data(),
                  .out = out.data(),
                  .weight = to_matrix(weight, inputs, gated ? 2 * outputs : outputs),
                  .bias = data_or_null(bias),
                  .residual = to_residual(residual, out),
                  .inputs = inputs,
                  .outputs = outputs,
                  .activation = to_activation(activation),
                  .gated = gated};
  const Path* path = cpu.path_for(op.weight.format);
  if (!adapters) return cpu.submit(size(out), path->linear, op);
  const Lora lora = to_lora(*adapters, op, size(out));
  cpu.submit(size(out), [op, lora, path, pool = cpu.pool.get()](int rows) {
    Linear adapted = op;
    if (require_slots(lora, rows)) adapted.lora = &lora;
    path->linear(*pool, adapted, rows);
  });
}

inline void experts(Cpu& cpu, OutRows out, Rows in, Rows logits,
                    const std::vector<std::tuple<MatrixFields, MatrixFields>>& weights,
                    std::optional<Rows> residual, int mlp_width, int chosen, bool normalized,
                    const std::string& activation) {
  const int count = size(logits, 1), width = size(in, 1);
  require_shape_of(out, in);
  require(size(logits) == size(in) && weights.size() == size_t(count),
          "each row needs a logit for each expert");
  require(chosen > 0 && chosen <= count && int64_t(chosen) * size(in) <= INT32_MAX,
          "the number of chosen experts is out of range");
  require(mlp_width > 0 && mlp_width <= INT32_MAX / 4, "the experts' width is out of range");
  std::vector<Matrix> gate_up, down;
  const Path* path = cpu.path;
  for (const auto& [first, second] : weights) {
    gate_up.push_back(to_matrix(first, width, 2 * mlp_width));
    down.push_back(to_matrix(second, mlp_width, width));
    for (const Format format : {gate_up.back().format, down.back().format}) {
      if (needs_float_operands(format)) path = cpu.path_for(format);
    }
  }
  Experts op{.in = in.data(),
             .out = out.data(),
             .logits = logits.data(),
             .residual = to_residual(residual, out),
             .count = count,
             .chosen = chosen,
             .width = width,
             .mlp_width = mlp_width,
             .normalized = normalized,
             .activation = to_activation(activation)};
  cpu.submit(size(out), [op, gate_up, down, path, pool = cpu.pool.get()](int rows) mutable {
    op.gate_up = gate_up.data();
    op.down = down.data();
    path->experts(*pool, op, rows);
  });
}

}  // namespace tokenmill::bindings
