"""The Parquet shard format: its manifest, schema and reader."""
