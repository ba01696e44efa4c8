"""The devices of a mesh, and the shards of a variable on them."""

import contextlib
import dataclasses
import itertools
import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from graphshard.errors import DeviceError
from graphshard.xla.manifest import Shape, Variable

Array = np.ndarray[Any, Any]
COUNT_FLAG = "xla_force_host_platform_device_count"


def dtype_of(name: str) -> Any:
    return jax.numpy.dtype(name)


def mesh_of(sizes: Mapping[str, int]) -> Mesh:
    count = math.prod(sizes.values())
    if COUNT_FLAG not in os.environ.get("XLA_FLAGS", "") and jax.config.jax_num_cpu_devices < 0:
        with contextlib.suppress(RuntimeError):  # JAX has made its devices already.
            if not jax.distributed.is_initialized():
                jax.config.update("jax_num_cpu_devices", count)
    devices = sorted(jax.devices(), key=lambda device: (device.process_index, device.id))
    if len(devices) < count:
        advice = f"; set JAX_NUM_CPU_DEVICES={count} before JAX starts"
        raise DeviceError(
            f"the model needs {count} devices, and JAX has {len(devices)} of the kind "
            f"{devices[0].platform}{advice * (devices[0].platform == 'cpu')}"
        )
    if jax.process_count() > 1 and len(devices) > count:
        raise DeviceError(
            f"the model is for {count} devices, and must use all {len(devices)} of the processes"
        )
    return Mesh(np.array(devices[:count]).reshape(*sizes.values()), tuple(sizes))


def spec_of(axes: Sequence[Sequence[str]]) -> PartitionSpec:
    return PartitionSpec(*(tuple(names) or None for names in axes))


@dataclasses.dataclass(frozen=True)
class Box:
    """Elements that lie together in a variable and in a shard."""

    begin: Shape
    shape: Shape
    begin_in_shard: Shape

    @property
    def in_shard(self) -> tuple[Any, ...]:
        ranges = zip(self.begin_in_shard, self.shape, strict=True)
        return (*(slice(first, first + size) for first, size in ranges), ...)


class Shards:
    """JAX's array has each device's shard, padded to the largest, one after another."""

    def __init__(self, variable: Variable, mesh: Mesh) -> None:
        self.variable, self.dtype = variable, dtype_of(variable.dtype)
        self._cuts = {cut.dimension: cut for cut in variable.cuts}
        dimensions = range(len(variable.shape))
        axes = [self._cuts[d].axes if d in self._cuts else () for d in dimensions]
        self._counts = [math.prod(mesh.shape[name] for name in names) for names in axes]
        # JAX keeps an array without elements replicated.
        self.sharding = NamedSharding(mesh, spec_of(axes if all(variable.shape) else ()))
        self.padded = tuple(sum(size for _, size, _ in self._runs(d, 0)) for d in dimensions)
        counts = self._counts if all(variable.shape) else [1] * len(dimensions)
        self.shape = tuple(size * n for size, n in zip(self.padded, counts, strict=True))

    def boxes(self, index: Sequence[slice]) -> list[Box]:
        """Of the shard at that place in JAX's array. Its padding is in none."""
        places = (
            (at.start or 0) // max(size, 1) for at, size in zip(index, self.padded, strict=True)
        )
        runs = itertools.product(*(self._runs(d, place) for d, place in enumerate(places)))
        boxes = (Box(*(tuple(run[n] for run in each) for n in range(3))) for each in runs)
        return [box for box in boxes if all(box.shape)]

    def filled(self, fill: Callable[[Box, Array], None] | None = None) -> jax.Array:
        """Only the shards of this process's devices are made, one at a time."""
        holders: dict[str, list[Any]] = {}
        indices = self.sharding.addressable_devices_indices_map(self.shape)
        for device, index in indices.items():
            holders.setdefault(str(index), []).append(device)
        arrays = []
        for devices in holders.values():
            shard = np.zeros(self.padded, self.dtype)
            for box in self.boxes(indices[devices[0]] or ()) if fill else ():
                fill(box, shard[box.in_shard])  # type: ignore[misc]
            # A buffer that NumPy shares could not be given to a call.
            arrays += [jax.device_put(shard, device, may_alias=False) for device in devices]
        return jax.make_array_from_single_device_arrays(self.shape, self.sharding, arrays)

    def own_values(self, array: jax.Array) -> Iterator[tuple[Box, Array]]:
        """Over all processes, each element comes once."""
        for shard in array.addressable_shards:
            if shard.replica_id == 0:
                values = np.array(shard.data)
                yield from ((box, values[box.in_shard]) for box in self.boxes(shard.index))

    def gathered(self, array: jax.Array) -> Iterator[tuple[Box, Array]]:
        """The same in one box, for the first process. All must ask."""
        everywhere = NamedSharding(self.sharding.mesh, spec_of(()))
        padded = np.asarray(jax.jit(lambda x: x, out_shardings=everywhere)(array))
        whole = np.empty(self.variable.shape, self.dtype)
        for index in self.sharding.devices_indices_map(self.shape).values():
            for box in self.boxes(index):
                whole[Box(box.begin, box.shape, box.begin).in_shard] = padded[index][box.in_shard]
        if jax.process_index() == 0 and whole.size:
            yield Box((0,) * whole.ndim, whole.shape, ()), whole

    def _runs(self, dimension: int, place: int) -> list[tuple[int, int, int]]:
        """Where each begins, its length, and where it begins in the shard."""
        size, count = self.variable.shape[dimension], self._counts[dimension]
        if (cut := self._cuts.get(dimension)) is None:
            return [(0, size, 0)]
        part = size // cut.parts
        first, end = (-(-part // cut.unit * at // count) * cut.unit for at in (place, place + 1))
        return [(n * part + first, end - first, n * (end - first)) for n in range(cut.parts)]
