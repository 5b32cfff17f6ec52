"""A sweep file and its overrides, turned into validated points. Knows neither torch nor Ray."""
