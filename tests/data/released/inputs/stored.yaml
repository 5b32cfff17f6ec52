description: A little of everything that a results folder can hold
params: {warmup: 2, steps: 2}
cases:
  - params: {model: toy-llama, dtype: float32, seq_len: 8}
    cases:
      - {task: prefill, card: t4}
      - {task: generate, new_tokens: 2, kv_cache: turboquant}
      - {task: train, method: lora, lora_targets: [q, v]}
  - {task: figquant-error, model: toy-llama}
  - {task: ternary-train, corpus: python-docs, width: 32, layers: 1, heads: 2, batch_size: 2, seq_len: 8}
  - task: own_tasks:grow
    memory_limit: 1MiB  # all fit: a traceback would put this machine's paths in a log
    largest: {name: size, max: 2}
expect:
  - {metric: validation_loss, max: 6, where: {task: ternary-train}, optional: true}
  - {status: ok, where: {task: prefill}}
summary: select task, count(*) as summed_rows from trials group by task order by task
