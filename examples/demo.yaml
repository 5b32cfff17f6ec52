# Training a toy model under a memory cap, so that some points fit and some do not, on a CPU as on a GPU.
task: train
params:
  model: toy-llama
  dtype: float32
  seq_len: 256
  memory_limit: 128MiB
  steps: 3
grid:
  batch_size: [1, 4, 32]
  checkpointing: [false, true]
