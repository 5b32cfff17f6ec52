description: long-context on a toy multimodal model with 16 MiB to fill
task: prefill
params:
  model: toy-qwen3.5
  images: null  # one image, if the model takes any
  image_size: 64
  memory_limit: 16MiB
  warmup: 2
  steps: 2
grid:
  quantization: [none, int8, nf4]
  dtype: [bfloat16]
cases:
  - grid: {seq_len: [128, 512]}
  - largest: {name: seq_len, min: 128, step: 128}
    params: {warmup: 0, steps: 1, repeat: search}
summary: |
  select model, card, memory_limit, quantization, dtype, batch_size, seq_len, status, total_parameters,
    vision_parameters, load_s, load_peak_bytes, load_rss_bytes, weights_bytes, peak_allocated_bytes, kv_stored_bytes,
    case when shared is not true then step_s end as step_s
  from trials where repeat::text is distinct from 'search'
  union all by name
  select model, card, memory_limit, quantization, dtype, batch_size, largest as seq_len, 'longest' as status,
    peak_allocated_bytes, kv_stored_bytes, limited_by, first_oom
  from fits
  order by model, card, memory_limit, quantization, dtype, batch_size, status = 'longest', seq_len
