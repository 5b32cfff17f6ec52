description: A chat model's memory on CogMemBench's five axes, against the chance level
task: cogmem-score
params:
  model: TinyLlama/TinyLlama-1.1B-Chat-v1.0
  dtype: float16
  cases_per_axis: 20
  new_tokens: 150
  seed: 42
timeout: 3600
summary: |
  select model, weights, dtype, quantization, seed, cases_per_axis, status, score, chance_score,
    acquisition_accuracy as acquisition, recall_accuracy as recall, decay_accuracy as decay,
    conflict_accuracy as conflict, consolidation_accuracy as consolidation
  from trials order by model, dtype, quantization, seed
