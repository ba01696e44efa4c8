"""The structs and functions of include/graphshard, whose headers describe them."""

from collections.abc import Callable, Sequence

__version__: str

class ModelSource:
    path: str
    checkpoint: str
    tags: list[str]

class ModelDestination:
    path: str
    force: bool
    link: bool
    follow_links: bool

class Instrumentation:
    time_passes: bool
    dump_dir: str
    verify_each: bool

class EntryOptions:
    signatures: list[str]
    feeds: list[str]
    fetches: list[str]
    targets: list[str]
    function: str
    input_shapes: list[str]
    batch: str
    sizes: list[str]

class ShardOptions:
    mesh: str
    devices: str
    cluster_file: str
    collectives: str
    xla: bool
    admin_signatures: bool
    layouts_file: str
    layouts: list[str]
    shard_update: bool
    shard_weights: bool
    micro_batches: int | None
    recompute: bool
    pipeline: str
    auto_plan: bool
    emit: str
    goal: str
    weight_names: list[str]
    memory: str
    save_layouts: str
    hardware: str
    reports: list[str]
    keep_report: bool
    dry_run: bool
    prints: list[str]
    entries: EntryOptions
    instrumentation: Instrumentation

class LowerOptions:
    devices: str
    emit: str
    batch: str
    no_dropout: bool
    float32: bool
    shard_update: bool
    feeds: list[str]
    fetches: list[str]
    targets: list[str]
    instrumentation: Instrumentation

class OptOptions:
    passes: list[str]
    devices: str
    soft_placement: bool
    feeds: list[str]
    fetches: list[str]
    targets: list[str]
    function: str
    instrumentation: Instrumentation

class ShardSummary:
    def to_html(self) -> str: ...
    def to_text(self) -> str: ...
    def to_json(self) -> str: ...

class LowerSummary:
    def to_text(self) -> str: ...
    def to_json(self) -> str: ...

class OptSummary:
    def to_json(self) -> str: ...

class Inspection:
    def to_text(self) -> str: ...
    def to_json(self) -> str: ...

class ClusterTask:
    def name(self) -> str: ...
    def address(self) -> str: ...

class ClusterSpec:
    def mesh_tasks(self) -> list[ClusterTask]: ...

_Step = Callable[[str], object]

def shard(s: ModelSource, d: ModelDestination, o: ShardOptions, step: _Step, /) -> ShardSummary: ...
def lower(s: ModelSource, d: ModelDestination, o: LowerOptions, step: _Step, /) -> LowerSummary: ...
def opt(s: ModelSource, d: ModelDestination, o: OptOptions, step: _Step, /) -> OptSummary: ...
def inspect(s: ModelSource, /) -> Inspection: ...
def specialize(program: str, entry: int, shapes: Sequence[Sequence[int]], /) -> str: ...
def describe_checkpoint(path: str, /) -> str: ...
def encode_checkpoint_index(described: str, /) -> bytes: ...
def checkpoint_checksum(array: object, /) -> int: ...
def read_cluster(path: str, /) -> ClusterSpec: ...
