"""LoRA on FigQuant weights. `prefill`, `generate` and `train` offer the method as `quantization=figquant`."""
