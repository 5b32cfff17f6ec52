"""The machine that this process is on: its GPUs, its memory and its processes."""
