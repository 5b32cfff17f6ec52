"""Runs a task's operators on the meta device, and follows its tensors."""
