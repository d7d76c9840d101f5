"""The KV cache as the engine sees it: which request holds which block. Start at `manager`."""
