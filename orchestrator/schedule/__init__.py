"""Evaluates the points that strategies ask for: reuse, retries, quarantine, and one row for each."""
