"""The tidy views, in DuckDB and in Polars."""
