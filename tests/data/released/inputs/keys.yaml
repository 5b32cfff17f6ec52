# Every key that a sweep file can have.
name: keys
description: Never run
task: own_tasks.py:grow
params: {seed: 1}
grid: {repeat: [1, 2]}
largest: {name: size, min: 2, max: 64, step: 2, headroom: 5%}
cases:
  - task: own_tasks.py:grow
    params: {warmup: 3}
    grid: {steps: [1, 2]}
    largest: size
    cases:
      - {memory_limit: 1GiB}
  - {card: t4}
exclude:
  - {repeat: 2, steps: 2}
expect:
  - {metric: peak_allocated_bytes, min: 1KiB, max: 1GiB, where: {repeat: 1}, optional: true}
  - {metric: largest, target: 8, tolerance: 5%, table: fits}
  - {status: [ok, oom]}
summary: select count(*) from trials
pass_env: [HF_TOKEN]
out: elsewhere
device: cpu
timeout: 60
gpus: 1
per_gpu: 2
address: 127.0.0.1:6379
wait: true
host_memory: 1GiB
rerun: true
keep_going: true
prune: true
snapshot: true
