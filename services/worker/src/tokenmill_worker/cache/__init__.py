"""The KV cache as a worker holds it: pages of memory, and block tables. Start at `kv_cache`."""
