"""Imports a task, and turns its function's parameters into data and back."""
