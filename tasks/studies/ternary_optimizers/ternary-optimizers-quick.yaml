description: ternary-optimizers on a smaller model, for 150 updates
task: ternary-train
params: {corpus: python-docs, width: 64, layers: 2, batch_size: 4, seq_len: 32, seed: 42, warmup: 2, steps: 148}
cases:
  - {optimizer: signsgd, dtype: float32, grid: {scale: [group, element]}}
  - grid: {optimizer: [lion, adam], dtype: [bfloat16, float32]}
expect:
  - {metric: validation_loss, max: 4.5}  # a uniform guess loses 5.55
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
