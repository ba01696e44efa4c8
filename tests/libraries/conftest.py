"""Tiny models with random weights. `./dev test-libraries` installs the libraries."""

import os

os.environ.update(
    NO_GCE_CHECK="true",
    JAX_PLATFORMS="cpu",
    CUDA_VISIBLE_DEVICES="",
    TF_CPP_MIN_LOG_LEVEL="3",
    HF_HUB_OFFLINE="1",
)
