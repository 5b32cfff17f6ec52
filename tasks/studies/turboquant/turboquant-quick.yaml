description: turboquant on a small model and a few paragraphs
params: {model: HuggingFaceTB/SmolLM2-135M-Instruct, dtype: bfloat16, kv_bits: 3, seed: 42}
cases:
  - {task: turboquant-error, corpus: python-docs, samples: 4, seq_len: 96}
  - task: generate
    params: {seq_len: 32, new_tokens: 4, warmup: 2, steps: 2}
    grid: {kv_cache: [plain, turboquant]}
expect:
  - metric: value_error
    target: 0.0345
    tolerance: 5%
    where: {task: turboquant-error, kv_bits: 3, weights: pretrained, status: ok}
    optional: true
summary: |
  select task, model, weights, dtype, seed, corpus, text_file, kv_cache, kv_bits, batch_size, seq_len, new_tokens,
    status, compression_ratio as ratio, output_cosine, worst_output_cosine, value_error, kv_stored_bytes,
    peak_allocated_bytes, case when shared is not true then decode_tokens_per_s end as decode_tokens_per_s
  from trials order by task desc, model, dtype, seed, batch_size, seq_len, new_tokens, kv_cache, kv_bits
