"""A model of PyTorch's CUDA caching allocator. It knows only sizes, and imports no torch."""
