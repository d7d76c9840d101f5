// The kernels that run before and after the experts' matmuls. A choice is one row's use of one
// expert, and choices are numbered row by row.
#include "logits.cuh"

// A block for each row. The chosen experts are valid and distinct even if the logits are NaN.
extern "C" __global__ void __launch_bounds__(1024)
    choose_experts(int* experts, float* weights, const Half* logits, int count, int chosen,
                   int normalized) {
  await_previous_kernel();
  logits += i64(blockIdx.x) * count;
  experts += i64(blockIdx.x) * chosen;
  weights += i64(blockIdx.x) * chosen;
  u64 last = ~u64(0);
  float peak = 0, total = 0;
  for (int k = 0; k < chosen; ++k) {
    u64 best = 0;
    for (int i = threadIdx.x; i < count; i += blockDim.x) {
      const u64 place = sort_key(read_logit(logits[i]), i);
      if (place < last) best = Max()(best, place);
    }
    last = reduce(best, Max());
    if (k == 0) peak = value_at(last);
    const float weight = expf(value_at(last) - peak);
    total += weight;
    if (threadIdx.x == 0) experts[k] = token_at(last), weights[k] = weight;
  }
  if (!normalized) {
    total = 0;
    for (int i = threadIdx.x; i < count; i += blockDim.x) total += expf(widen(logits[i]) - peak);
    total = reduce(total, Sum());
  }
  for (int k = 0; threadIdx.x == 0 && k < chosen; ++k) weights[k] /= total;
}

// A block for each expert. `members` is [expert, rows], since a row chooses an expert at most once.
extern "C" __global__ void __launch_bounds__(1024)
    list_choices(int* members, int* counts, const int* experts, int rows, int chosen) {
  await_previous_kernel();
  members += i64(blockIdx.x) * rows;
  int found = 0;
  for (int first = 0; first < rows; first += blockDim.x) {
    const int row = first + threadIdx.x;
    int choice = -1;
    for (int k = 0; row < rows && k < chosen; ++k) {
      if (experts[row * chosen + k] == int(blockIdx.x)) choice = row * chosen + k;
    }
    const Scan<int> sums = scan(int(choice >= 0));
    if (choice >= 0) members[found + sums.before] = choice;
    found += sums.total;
  }
  if (threadIdx.x == 0) counts[blockIdx.x] = found;
}

// A block for each row, which adds its results in the order in which it chose them.
extern "C" __global__ void __launch_bounds__(1024)
    mix_results(Half* out, const Half* results, const float* weights, const Half* residual,
                int has_residual, int chosen, int width) {
  await_previous_kernel();
  const i64 row = blockIdx.x;
  for (int i = threadIdx.x; i < width; i += blockDim.x) {
    float sum = 0;
    for (i64 choice = row * chosen; choice < (row + 1) * chosen; ++choice) {
      sum += weights[choice] * widen(results[choice * width + i]);
    }
    out[row * width + i] = narrow(has_residual ? sum + widen(residual[row * width + i]) : sum);
  }
}
