# Sweeps a training script without changing it. The parameters' names are whatever `args` uses.
name: minigpt
task: script
params:
  script: train.py
  args: "--batch {batch_size} --block {block} --out {trial_dir}"
  memory_limit: 64MiB
grid:
  batch_size: [4, 256]
  block: [32, 64]
