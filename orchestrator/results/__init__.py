"""Arrow parts, the parquet tables that are merged from them, and ways to read those."""
