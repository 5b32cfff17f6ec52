description: The memory of each part of the music model ACE-Step 1.5, their sum, and what is left on the card
task: ace-step-part
params: {warmup: 1, steps: 3}  # add card: rtx-3060 for another card's budget, or checkpoint: FOLDER for real weights
cases:
  - part: context
  - part: dit
    grid: {guidance: [false, true], duration_s: [60, 120, 240], batch_size: [1, 2, 4]}
  - {part: condition-encoder, seq_len: 2048}
  - grid: {part: [audio-tokenizer, audio-detokenizer], duration_s: [240]}
  - {part: vae, dtype: float16, grid: {chunk_frames: [256, 512, 1024]}}
  - {part: text-encoder, seq_len: 256}
  - grid: {part: [lm-0.6b, lm-1.7b, lm-4b], seq_len: [2048, 4096]}
summary: |
  with runs as (
    select *, concat_ws(' ', card, cap_bytes, gpu_name, source, checkpoint, sizes) as setting,
      peak_allocated_bytes - weights_bytes as working
    from trials
  ), parts as (
    -- The LMs are optional, and every other part stays loaded. A part that ran in two dtypes has no one size.
    select setting, part, max(card) as card, max(memory_limit) as memory_limit, max(device) as device,
      case when min(weights_bytes) = max(weights_bytes) then max(weights_bytes) end as held,
      max(case when part = 'context' then context_bytes end) as context, max(cap_bytes) as cap,
      max(gpu_total_bytes) as total
    from runs where not starts_with(part, 'lm-') group by setting, part
  ), base as (
    -- A CPU has no context, and a cap has it taken off.
    select setting, max(card) as card, max(memory_limit) as memory_limit,
      sum(held) + case when max(device) = 'cpu' then 0 else max(context) end as budget,
      coalesce(max(cap), max(total) - max(context)) - sum(held) as room
    from parts group by setting having count(held) = 6
  ), rooms as (
    select setting, room from base
  )
  select card, memory_limit, part, dtype, guidance, duration_s, chunk_frames, seq_len, batch_size, status,
    case when part = 'context' then context_bytes else weights_bytes end as resident_bytes, working as working_bytes,
    kv_stored_bytes, case when shared is not true then step_s end as step_s,
    room - case when starts_with(part, 'lm-') then peak_allocated_bytes else working end as left_bytes
  from runs left join rooms using (setting)
  union all by name
  select card, memory_limit, 'base budget' as part, budget as resident_bytes, room as left_bytes from base
  order by card, memory_limit, part = 'base budget', part, guidance, duration_s, chunk_frames, seq_len, batch_size
