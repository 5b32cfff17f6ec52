"""Results as people and other programs read them: the terminal, JSON and CSV, and the report."""
