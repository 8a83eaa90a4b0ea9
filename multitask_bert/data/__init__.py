"""Text to token ids and batches, the readers of each file format, and the cache."""
