"""The longest context that fits. The study uses `prefill`, and has no code of its own."""
