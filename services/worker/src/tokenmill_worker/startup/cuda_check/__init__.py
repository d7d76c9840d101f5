"""The start-up check that compares the CUDA kernels with plain torch before they serve."""
