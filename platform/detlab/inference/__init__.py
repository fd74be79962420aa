"""Loading a trained detector and running it on images, files or shards."""
