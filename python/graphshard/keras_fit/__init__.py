"""Keras's own `fit`, `evaluate` and `predict`, on shards."""
