"""Dataset preparation into Parquet shards, and loading of shards as batches."""
