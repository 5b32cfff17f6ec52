"""Runs trials as Ray tasks, on an embedded Ray or on a cluster."""
