"""Where workers run: local processes or Ray actors, and the GPUs that they may use."""
