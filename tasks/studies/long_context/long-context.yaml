description: Memory and prefill time of a multimodal model by precision and context, and the longest context that fits
task: prefill
params:
  model: qwen3.5-9b
  images: null  # one image, if the model takes any
  warmup: 1
  steps: 3
grid:
  quantization: [none, int8, nf4]
  dtype: [bfloat16, float16]
cases:
  - grid: {seq_len: [512, 2048, 8192, 32768]}
  - largest: {name: seq_len, min: 512, step: 256}  # up to the model's own limit
    params: {warmup: 0, steps: 1, repeat: search}  # one pass shows whether it fits; the summary goes by the label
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
