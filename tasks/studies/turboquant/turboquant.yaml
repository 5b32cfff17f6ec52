description: TurboQuant's KV cache - its stored bytes, its effect on every layer's attention, and the speed of decoding
params: {model: Qwen/Qwen2.5-1.5B, dtype: float16, seed: 42}
cases:
  - task: turboquant-error
    params: {corpus: wikitext-103, samples: 100, seq_len: 256}
    grid: {kv_bits: [2, 3, 4]}
  - task: generate
    params: {new_tokens: 64, kv_bits: 3, warmup: 1, steps: 5}
    grid: {seq_len: [64, 8192, 32000], kv_cache: [plain, turboquant]}
# The published output cosine came from random queries and the published speed from a B200, so neither is a gate.
expect:
  - metric: compression_ratio
    target: 5.02
    tolerance: 5%
    where: {kv_bits: 3, head_size: 128, dtype: [float16, bfloat16], status: ok}
    optional: true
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
