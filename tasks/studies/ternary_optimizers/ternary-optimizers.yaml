description: SignSGD, Lion and Adam on a ternary byte model, from the same weights and on the same batches
task: ternary-train
params:
  corpus: tiny-shakespeare
  learning_rate: 3.0e-4
  seed: 42
  warmup: 10  # 2,500 updates in all
  steps: 2490
cases:
  - {optimizer: signsgd, dtype: float32, grid: {scale: [group, element]}}
  - grid: {optimizer: [lion, adam], dtype: [bfloat16, float32]}
timeout: 3600
summary: |
  with runs as (
    select *, concat_ws(' ', learning_rate, weight_decay, text_sha256, seed, width, layers, heads, batch_size, seq_len,
      warmup, steps, repeat, gpu_name) as setting
    from trials
  ), first_arm as (  -- a setting with several gets no ratio
    select setting, max(final_loss) as first_loss from runs
    where optimizer = 'signsgd' and scale = 'group' group by setting having count(*) = 1
  )
  select optimizer, dtype, scale, learning_rate, weight_decay, seed, corpus, text_file, status, final_loss,
    final_loss / first_loss as vs_first, min_loss, validation_loss,
    case when shared is not true then step_s end as step_s, peak_allocated_bytes, weights_bytes, optimizer_state_bytes
  from runs left join first_arm using (setting)
  order by corpus, text_file, learning_rate, weight_decay, seed, optimizer desc, scale desc, dtype
