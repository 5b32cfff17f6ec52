"""What runs inside a trial's process: stages, timing and memory."""
