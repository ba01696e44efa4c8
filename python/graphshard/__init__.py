"""Splits TensorFlow models across devices."""
