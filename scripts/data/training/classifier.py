"""Text classification with Trainer: loader workers, padding, metrics, early stopping, and pruned checkpoints."""

import multiprocessing
import sys

import numpy as np
from datasets import Dataset
from transformers import (
    AutoModelForSequenceClassification,
    AutoTokenizer,
    EarlyStoppingCallback,
    Trainer,
    TrainingArguments,
)

multiprocessing.set_start_method("fork")  # the script has no main guard
name, out = sys.argv[1:]
tokenizer = AutoTokenizer.from_pretrained(name)
texts = [" ".join(f"w{(row * n) % 200}" for n in range(40 + row * 7 % 200)) for row in range(320)]
data = Dataset.from_dict({"text": texts, "label": [row % 3 for row in range(len(texts))]})
data = data.map(lambda rows: tokenizer(rows["text"]), batched=True).train_test_split(64, seed=0)


def scores(evaluation):
    guesses = np.argmax(evaluation.predictions, axis=-1)
    return {"accuracy": (guesses == evaluation.label_ids).mean()}


settings = TrainingArguments(
    out,
    per_device_train_batch_size=16,
    per_device_eval_batch_size=32,
    fp16=True,
    dataloader_num_workers=2,
    eval_strategy="steps",
    eval_steps=1,
    save_steps=1,
    save_total_limit=1,
    load_best_model_at_end=True,
    metric_for_best_model="accuracy",
    report_to="none",
)
Trainer(
    AutoModelForSequenceClassification.from_pretrained(name, num_labels=3),
    settings,
    train_dataset=data["train"],
    eval_dataset=data["test"],
    processing_class=tokenizer,
    compute_metrics=scores,
    callbacks=[EarlyStoppingCallback(10)],
).train()
