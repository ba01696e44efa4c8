"""What a sharded model was made from."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # The copy of this package that the command carries has no `_core`.
    from graphshard.native import Names, PathLike

DEFAULT_KEY = "serving_default"


@dataclasses.dataclass(frozen=True)
class Origin:
    """The original's files, and how they were read."""

    path: Path
    checkpoint: "PathLike | None" = None
    tags: "Names" = ()
    function: str = ""
    entries: Mapping[str, list[str]] = dataclasses.field(default_factory=dict)
    # Whether the output's initialisers give the only values, as after `shapes_only`.
    lacks_values: bool = False
