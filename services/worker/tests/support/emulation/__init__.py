"""A GPU made of the host's processor, which runs the CUDA backend's own sources."""
