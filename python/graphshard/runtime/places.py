"""Where a sharded model keeps each variable and table."""

import dataclasses
import itertools
import re
from collections.abc import Mapping, Sequence
from typing import Any

from graphshard.devices import all_nodes
from graphshard.summaries import Summary

# As NumPy arrays: a variable's value alone, or a table's keys and values.
Value = tuple[Any, ...]
# Ends the name of a GPU's shard that lies on its host.
OF_DEVICE = re.compile(r"/of_device_\d+$")


@dataclasses.dataclass(frozen=True)
class Shard:
    # Where it begins and ends in the first dimensions. It has all of the others.
    bounds: tuple[tuple[int, int], ...]
    # For each copy, its device and the ending of its name there.
    copies: tuple[tuple[str, str], ...]

    @property
    def index(self) -> Any:
        return (*itertools.starmap(slice, self.bounds), ...)


@dataclasses.dataclass(frozen=True)
class VariablePlace:
    name: str
    dtype: Any
    shards: tuple[Shard, ...]
    # Where each shard has a piece of each of several parts: the dimension, and the numbers of parts
    # and of shards. The bounds then count along the shards' pieces, one shard after another.
    interleavings: tuple[tuple[int, int, int], ...] = ()


@dataclasses.dataclass(frozen=True)
class TablePlace:
    name: str
    # The NodeDefs that give its parts' handles, and the values of their inputs.
    nodes: Sequence[Any] = dataclasses.field(compare=False)
    operands: Sequence[Any] = dataclasses.field(compare=False)


Place = VariablePlace | TablePlace


def bound(size: int, unit: int, shard: int, count: int) -> int:
    """Where a shard begins, as in the compiler's `Split::bound`."""
    return -(-(size // unit) * shard // count) * unit


class Places:
    def __init__(self, plan: Summary, graph: Any) -> None:
        self._variables = {variable["name"]: variable for variable in plan.variables}
        self._stage_axis = plan.pipeline
        self._devices = [device["name"] for device in plan.devices]
        axes = (axis.split("=") for axis in plan.mesh.split(","))
        self._sizes = {name: int(size) for name, size in axes}
        points = itertools.product(*map(range, self._sizes.values()))
        self._coordinates = [dict(zip(self._sizes, point, strict=True)) for point in points]
        nodes = sorted(all_nodes(graph), key=lambda node: bool(node.device))
        self._nodes = {n.attr["shared_name"].s: n for n in nodes if "shared_name" in n.attr}

    def of_table(self, name: str, operands: Sequence[Any]) -> TablePlace | None:
        names = [name, *(f"{name}/part_{number}" for number in range(len(self._devices)))]
        nodes = [self._nodes[each.encode()] for each in names if each.encode() in self._nodes]
        return TablePlace(name, nodes, operands) if nodes else None

    def of_variable(self, name: str, variable: Any) -> VariablePlace:
        planned = self._variables[name]
        copies: dict[tuple[tuple[int, int], ...], list[tuple[str, str]]] = {}
        is_single = planned.get("first_device_only")
        for number, device in enumerate(self._devices[:1] if is_single else self._devices):
            stage = self._coordinates[number].get(self._stage_axis)
            if not is_single and planned.get("stage", stage) != stage:
                continue
            ending = f"/of_device_{number}"
            if (on_host := self._nodes.get((name + ending).encode())) is not None:
                copy = on_host.device, ending
            else:
                copy = (is_single and self._nodes[name.encode()].device) or device, ""
            bounds = self._bounds(planned, variable.shape, self._coordinates[number])
            copies.setdefault(bounds, []).append(copy)
        shards = tuple(Shard(bounds, tuple(held)) for bounds, held in copies.items())
        interleavings = tuple(
            (dimension, parts, len({shard.bounds[dimension] for shard in shards}))
            for dimension, parts in enumerate(planned.get("parts", ()))
            if parts > 1
        )
        return VariablePlace(name, variable.dtype, shards, interleavings)

    def _bounds(
        self, planned: Mapping[str, Any], shape: Any, coordinates: Mapping[str, int]
    ) -> tuple[tuple[int, int], ...]:
        if planned["layout"] == "_":
            return ()
        bounds, units = [], dict(enumerate(planned.get("units", ())))
        for dimension, axes in enumerate(planned["layout"].split(",")):
            shard, count = 0, 1
            for axis in () if axes == "_" else axes.split("+"):
                shard = shard * self._sizes[axis] + coordinates[axis]
                count *= self._sizes[axis]
            size, unit = shape[dimension], units.get(dimension, 1)
            bounds.append((bound(size, unit, shard, count), bound(size, unit, shard + 1, count)))
        return tuple(bounds)
