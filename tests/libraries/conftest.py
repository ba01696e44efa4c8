"""Tiny models of the libraries, with random weights. `./dev test-libraries` installs what they need."""

import os

os.environ.update(
    NO_GCE_CHECK="true",
    JAX_PLATFORMS="cpu",
    CUDA_VISIBLE_DEVICES="",
    TF_CPP_MIN_LOG_LEVEL="3",
    HF_HUB_OFFLINE="1",
)
