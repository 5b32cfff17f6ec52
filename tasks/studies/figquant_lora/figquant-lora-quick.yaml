description: figquant-lora on a toy model, and the error on GPT-2
cases:
  - task: train
    params: {model: toy-llama, dtype: float32, method: lora, batch_size: 2, warmup: 2, steps: 3}
    grid: {seq_len: [32, 128], quantization: [none, nf4, figquant], figquant_mode: [lowram, figcache, fast]}
  - {task: figquant-error, model: openai-community/gpt2}
expect:
  - metric: mse_reduction
    target: 0.053
    tolerance: 5%
    where: {task: figquant-error, model: openai-community/gpt2, weights: pretrained, status: ok}
    optional: true
  - metric: bytes_per_weight
    target: 0.531
    tolerance: 1%
    where: {task: figquant-error, status: ok}
    optional: true
summary: |
  with runs as (
    select *, case when shared is not true then step_s end as alone_s,
      concat_ws(' ', model, dtype, autocast, attention, method, lora_rank, optimizer, batch_size, seq_len, accumulation,
        checkpointing, card, repeat, gpu_name, source) as setting
    from trials
  ), peaks as (
    select row_id,
      max(case when stage = 'forward' then peak_allocated_bytes end) as forward_bytes,
      max(case when stage = 'backward' then peak_allocated_bytes end) as backward_bytes
    from stages group by row_id
  ), nf4 as (  -- a setting with several gets no ratio
    select setting, max(peak_allocated_bytes) as nf4_peak, max(alone_s) as nf4_s from runs
    where quantization = 'nf4' group by setting having count(*) = 1
  )
  select
    case when task = 'figquant-error' then 'error'
      else concat_ws(' ', coalesce(figquant_mode, quantization), nullif(figquant_scope, 'all-linear'),
        case when checkpointing then 'checkpointed' end) end as arm,
    model, card, dtype, lora_rank, batch_size, seq_len, status, packed_weights_bytes as packed_bytes,
    other_weights_bytes as other_bytes, adapter_bytes, forward_bytes, backward_bytes, alone_s as step_s,
    peak_allocated_bytes::double / nf4_peak as peak_vs_nf4, alone_s / nf4_s as time_vs_nf4, mse_reduction
  from runs left join peaks using (row_id) left join nf4 using (setting)
  order by task desc, model, card, lora_rank, checkpointing, batch_size, seq_len, arm
