"""Strategies: each asks for points, and is told their results."""
