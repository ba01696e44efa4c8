"""Runs the output of `--emit stablehlo` with JAX. Nothing here imports TensorFlow."""
