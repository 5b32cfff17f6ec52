"""What stored results say: gates, comparisons, and the settings that fit."""
