"""Splits TensorFlow models across devices.

    step = graphshard.shard(train_step, (x, y), mesh={"data": 2, "model": 4}, auto=True)
    loss = step(x, y)

TensorFlow is imported only when a model is traced or run.
"""

import importlib
import pkgutil
from typing import TYPE_CHECKING

from graphshard.errors import (
    CallError,
    DeviceError,
    Error,
    ModelError,
    UsageError,
    VerificationError,
)

if TYPE_CHECKING:
    from graphshard.capture.hollow import shapes_only
    from graphshard.commands import inspect, load, lower, run_passes
    from graphshard.constraints import constrain
    from graphshard.devices import use_cpu_devices
    from graphshard.keras_fit.distribution import Distribution, distribute
    from graphshard.runtime.workers import WorkerError
    from graphshard.sharded_model import ShardedModel
    from graphshard.sharding import shard
    from graphshard.summaries import Plan, Summary
    from graphshard.verifying import verify

    __version__: str

__all__ = [
    "CallError",
    "DeviceError",
    "Distribution",
    "Error",
    "ModelError",
    "Plan",
    "ShardedModel",
    "Summary",
    "UsageError",
    "VerificationError",
    "WorkerError",
    "constrain",
    "distribute",
    "inspect",
    "load",
    "lower",
    "run_passes",
    "shapes_only",
    "shard",
    "use_cpu_devices",
    "verify",
]

# In a checkout, `_core` lies in the build folder.
__path__ = pkgutil.extend_path(__path__, __name__)

# Imported on first use: the copy of this package that the command carries has no `_core`.
_HOMES = {
    **dict.fromkeys(("inspect", "load", "lower", "run_passes"), "commands"),
    **dict.fromkeys(("distribute", "Distribution"), "keras_fit.distribution"),
    "shard": "sharding",
    "shapes_only": "capture.hollow",
    "verify": "verifying",
    "constrain": "constraints",
    "use_cpu_devices": "devices",
    "ShardedModel": "sharded_model",
    "WorkerError": "runtime.workers",
    "Plan": "summaries",
    "Summary": "summaries",
    "__version__": "_core",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'graphshard' has no attribute '{name}'")
        return getattr(importlib.import_module(f"graphshard.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return sorted(__all__)
