"""The devices that a model needs, and those that the process has."""

from collections.abc import Iterable
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import context

from graphshard.errors import DeviceError, UsageError

# Job, task, type and number.
Device = tuple[str, int, str, int]


def use_cpu_devices(count: int) -> None:
    """Gives TensorFlow at least `count` CPU devices. Call it before TensorFlow runs anything."""
    if count < 1:
        raise UsageError(f"use_cpu_devices takes a count of at least 1, not {count}")
    if (present := cpu_count()) >= count:
        return
    cpu = tf.config.list_physical_devices("CPU")[0]
    try:
        tf.config.set_logical_device_configuration(
            cpu, [tf.config.LogicalDeviceConfiguration()] * count
        )
    except RuntimeError:
        raise DeviceError(
            f"it is too late for {count} CPU devices: TensorFlow has started with {present}. Call "
            f"graphshard.use_cpu_devices({count}) before making any tensor, variable or model"
        ) from None


def process_config() -> Any:
    """The ConfigProto that tf.config has built. Reading it does not start TensorFlow."""
    return context.context().config


def cpu_count() -> int:
    return int(process_config().device_count.get("CPU", 1))


def parse_device(name: str) -> Device:
    spec = tf.DeviceSpec.from_string(name)
    kind = spec.device_type or "CPU"
    return spec.job or "localhost", spec.task or 0, kind.upper(), spec.device_index or 0


def host_of(device: str) -> str:
    """The first CPU of the process that has the device."""
    task, has_type, _ = device.partition("/device:")
    return f"{task if has_type else ''}/device:CPU:0"


def all_nodes(graph: Any) -> list[Any]:
    return [*graph.node, *(node for f in graph.library.function for node in f.node_def)]


def needed_devices(graph: Any) -> set[Device]:
    return {parse_device(name) for name in {node.device for node in all_nodes(graph)} if name}


def local_count(devices: Iterable[Device], kind: str) -> int:
    return max((d[3] + 1 for d in devices if d[0] == "localhost" and d[2] == kind), default=0)


def require_devices(needed: set[Device], present: Iterable[str]) -> None:
    if missing := sorted(needed - {parse_device(name) for name in present}):
        job, task, kind, number = missing[0]
        if job == "localhost":
            raise DeviceError(
                f"the model needs {kind}:{number}, which TensorFlow does not find here; "
                "shard it for the devices that tf.config.list_logical_devices() gives"
            )
        name = f"/job:{job}/task:{task}/device:{kind}:{number}"
        raise DeviceError(
            f"the model needs {name}, which is out of reach; give cluster=, and start its workers"
        )


def require_process_devices(needed: set[Device]) -> None:
    # Listing the devices starts TensorFlow, after which the remedy would come too late.
    if (count := local_count(needed, "CPU")) > cpu_count():
        raise DeviceError(
            f"the model needs {count} CPU devices, and this process has {cpu_count()}. Call "
            f"graphshard.use_cpu_devices({count}) before making any tensor, variable or model"
        )
    require_devices(needed, [device.name for device in tf.config.list_logical_devices()])
