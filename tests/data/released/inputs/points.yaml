# Points whose ids must never change: every built-in task, a user's, and each kind of value.
cases:
  - {task: [prefill, generate, train, cogmem-score, figquant-error, turboquant-error], model: toy-llama}
  - {task: ace-step-part, part: dit, grid: {duration_s: [60, 2.5]}}
  - {task: ternary-train, learning_rate: 1e-4, text_file: ./keys.yaml}
  - {task: script, script: own_tasks.py, args: "--rate {rate} --name {name}", rate: 1e-3, name: a b}
  - task: train
    model: toy-llama
    cases:
      - {method: lora, lora_targets: [q, v], lora_alpha: 0.5, quantization: 4bit, dtype: fp16}
      - {config: {num_hidden_layers: 1}, checkpointing: yes}
      - {method: lora, quantization: figquant, figquant_mode: fast}
  - {task: prefill, model: toy-qwen3.5, images: null}
  - {task: generate, model: toy-llama, kv_cache: turboquant, kv_bits: 2}
  - {task: own_tasks:grow, size: 2}
  - task: own_tasks.py:typed
    cases:
      - grid: {rate: [0.1, 1, 1e-4, 2_000.5]}
      - grid: {sizes: [[1, 2], [2, 1], 3]}
      - grid: {file: [keys.yaml, a/../b.txt, /data/c.txt]}
      - grid: {label: [1.10, "no", naïve]}
      - grid: {untyped: [1.0, text, true, [1, a]]}
      - {flag: true}
      - {mode: packed, grid: {bits: [4, 2]}}
      - {extra: {b: 1, a: [2.0]}}
      - {env: {B: "1", A: two}}
      - {seed: 7, warmup: 0, steps: 1, gpu_type: H100}
      - grid: {repeat: [1, again]}
      - grid: {memory_limit: [8GiB, 24 GB]}
      - grid: {card: [t4, rtx-4090, h200]}
