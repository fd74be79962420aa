"""Planning, writing and caching of shards."""
