"""transformers' Trainer, with its own arguments: trainer.py MODEL --output_dir OUT [--fsdp ...]"""

import sys

import torch
import transformers

folder = sys.argv.pop(1)
(arguments,) = transformers.HfArgumentParser(transformers.TrainingArguments).parse_args_into_dataclasses()
model = transformers.AutoModelForCausalLM.from_pretrained(folder)
examples = [{"input_ids": ids, "labels": ids} for ids in torch.randint(200, (512, 256))]
transformers.Trainer(model, arguments, train_dataset=examples).train()
