// Mistakes that the emulation must notice.

extern "C" __global__ void overruns(int* out, int count) {
  await_previous_kernel();
  if (threadIdx.x <= count) out[threadIdx.x] = 0;
}

extern "C" __global__ void misaligns(int* out, int count) {
  await_previous_kernel();
  *reinterpret_cast<long long*>(out + 1) = count;
}

extern "C" __global__ void diverges(int*, int count) {
  await_previous_kernel();
  if (threadIdx.x < count) __syncthreads();
}

extern "C" __global__ void jumps_the_queue(int* out, int count) { *out = count; }
