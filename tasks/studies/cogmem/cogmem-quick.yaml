description: cogmem on a small model, with four cases an axis and short replies
task: cogmem-score
params:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  dtype: float32
  cases_per_axis: 4
  new_tokens: 16
  batch_size: 4
  seed: 42
summary: |
  select model, weights, dtype, quantization, seed, cases_per_axis, status, score, chance_score,
    acquisition_accuracy as acquisition, recall_accuracy as recall, decay_accuracy as decay,
    conflict_accuracy as conflict, consolidation_accuracy as consolidation
  from trials order by model, dtype, quantization, seed
