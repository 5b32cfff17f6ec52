"""A quantised KV cache. `generate` offers the method as `kv_cache=turboquant`."""
