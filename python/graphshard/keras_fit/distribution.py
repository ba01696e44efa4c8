"""`graphshard.distribute`."""

import functools
import inspect
import threading
from collections.abc import Callable, Mapping
from typing import Any

import tensorflow as tf

from graphshard.cluster_options import cluster_file, cluster_of
from graphshard.errors import UsageError
from graphshard.file_names import local_path
from graphshard.keras_archive import KERAS_WEIGHTS, load_keras_weights
from graphshard.keras_fit.checkpoints import callback_class
from graphshard.keras_fit.loops import Loop
from graphshard.keras_fit.recovery import Run, by_name
from graphshard.keras_fit.shards import Shards, Step, shard_step
from graphshard.keras_fit.steps import Form, without_optionals
from graphshard.keras_fit.versions import KINDS, keras_of, require_shardable
from graphshard.layouts import choose_mesh
from graphshard.native import PathLike, path_text
from graphshard.scratch import Scratch
from graphshard.sharding import shard
from graphshard.summaries import Summary

# The keywords of `shard` that pick among a saved model's entry points.
OF_SAVED_MODELS = (
    "example_kwargs",
    "function",
    "signatures",
    "tags",
    "feeds",
    "fetches",
    "targets",
)
OF_TARGET = ("auto", "goal", "memory", "hardware", "devices", "cluster", "collectives")
WRITTEN_FILES = ("output", "report", "save_layouts", "dump_dir")
MARK = "_graphshard_distribution"


def distribute(model: Any, example_inputs: Any = None, **options: Any) -> "Distribution":
    """Makes a Keras model's own `fit`, `evaluate`, `predict` and `*_on_batch` run sharded.

    The keywords are those of `shard`. The model is sharded when its first batch comes, or at once
    if `example_inputs` is a batch such as `(x, y)`, or a dataset of them.
    """
    require_shardable(model)
    try:
        inspect.signature(shard).bind(model, **options)
    except TypeError as error:
        raise UsageError(f"distribute takes the keywords of shard: it {error}") from None
    if given := [name for name in OF_SAVED_MODELS if options.get(name)]:
        raise UsageError(f"{given[0]}= goes with shard; distribute shards the model's own steps")
    if options.get("emit", "tensorflow") != "tensorflow":
        raise UsageError("emit= goes with shard; Keras's loops run on TensorFlow")
    check_target(options)
    return Distribution(model, example_inputs, options)


def check_target(options: Mapping[str, Any]) -> None:
    """Plans a graph of one node, so that a slip shows before the data is loaded."""
    if options.get("layouts_file") and options.get("mesh") is None:
        return
    mesh = choose_mesh(options.get("mesh"), options.get("layouts")).text
    target = {name: options[name] for name in OF_TARGET if name in options}
    with Scratch() as scratch:
        graph = scratch.path / "empty.gs"
        graph.write_text("x = Placeholder dtype=bool shape=shape[]\n")
        shard(graph, feeds="x", fetches="x", mesh=mesh, dry_run=True, **target)


class Distribution:
    """What `distribute` returns. The model keeps it, and so you need not."""

    def __init__(self, model: Any, example: Any, options: dict[str, Any]) -> None:
        self.model, self._options, self._lock = model, dict(options), threading.RLock()
        self._shards: Shards | None = None
        self._plan: Summary | None = None
        self._scratch, self._replaced = Scratch(), list[str]()
        file = cluster_file(options.get("cluster"), self._scratch)
        self._cluster = cluster_of(file, options.get("key"), options.get("timeout"))
        tasks = self._cluster.read_addresses() if self._cluster else ()
        self.hosts = [f"{task}/device:CPU:0" for task in tasks]
        self._example = None
        if example is not None:
            self._example = Form.of(without_optionals(getattr(example, "element_spec", example)))
        if options.get("dry_run"):
            self._plan = self._preview()
            return
        if earlier := vars(model).get(MARK):
            earlier.close()
        if path_text(options.get("weights")).endswith(KERAS_WEIGHTS):
            load_keras_weights(model, path_text(self._options.pop("weights")))
        self._take_over()
        try:
            if self._example or self._options.get("weights"):
                kind, form = self._known_step()
                self.shards_for(self._make_function(kind).step, form, form)
        except BaseException:
            self.close()
            raise

    @property
    def plan(self) -> Summary:
        """That of the training step. Until one has run or had an example, that of another step."""
        if self._plan is None:
            self._plan = self._preview()
        return self._plan

    def checkpoints(self, folder: PathLike, *, every: int | None = None, keep: int = 3) -> Any:
        """A callback for `fit`, which saves after each epoch, or after `every` so many steps.

        The files are written while training goes on, and the last `keep` stay. `fit` goes on from
        the newest: when it is called, and when a worker has died and come back.
        """
        kind = callback_class(keras_of(self.model).callbacks.Callback)
        return kind(self, local_path(folder, "checkpoints"), every, keep)

    def close(self) -> None:
        """Gives the model its values and its own steps back, and frees the shards."""
        with self._lock:
            self._close_shards()
            for name in self._replaced:
                vars(self.model).pop(name)
            if self._replaced:
                self._forget_functions()
            self._replaced = []

    def __enter__(self) -> "Distribution":
        return self

    def __exit__(self, *raised: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<graphshard.Distribution of {self.model.name}>"

    def shards_for(self, step: Step, form: Form, example: Form) -> Shards:
        """A new training step is planned anew, as it needs the most."""
        with self._lock:
            if not self._replaced:
                raise UsageError("the distribution is closed")
            if self._shards and step.kind == "train" and self._shards.step is not step:
                self._close_shards()
            if not self._shards:
                self._shards = Shards(self.model, step, form, example, self._options)
                self._plan = self._shards.plan
                # The model has these weights now, and these files are ours.
                self._options.pop("weights", None)
                self._options.pop("weight_names", None)
                self._options["force"] = True
            return self._shards

    def _close_shards(self) -> None:
        if self._shards:
            self._shards.close()
            self._shards = None

    def _known_step(self) -> tuple[str, Form]:
        """One that can be traced without a batch from Keras."""
        if self._example:
            has_labels = type(self._example.specs) is tuple and len(self._example.specs) > 1
            is_compiled = getattr(self.model, "optimizer", None) is not None
            return "train" if is_compiled and has_labels else "predict", self._example
        if not getattr(self.model, "inputs", None):
            raise UsageError("the model states no inputs: give distribute example_inputs=(x, y)")
        inputs = getattr(self.model, "input", self.model.inputs[0])
        return "predict", Form(
            (tf.nest.map_structure(lambda x: tf.TensorSpec(x.shape, x.dtype), inputs),)
        )

    def _preview(self) -> Summary:
        kind, form = self._known_step()
        left_out = () if self._options.get("dry_run") else WRITTEN_FILES
        options = {name: x for name, x in self._options.items() if name not in left_out}
        return shard_step(self.model, kind, form, form, options | {"dry_run": True}).plan  # type: ignore[no-any-return]

    def _take_over(self) -> None:
        model = self.model
        own = {f"make_{k}_function": functools.partial(self._make_function, k) for k in KINDS}
        own |= {"fit": self._wrapped(model.fit, self._fit)}
        own |= {n: self._wrapped(getattr(model, n), self._save) for n in ("save", "save_weights")}
        # Keras would track what is set as an attribute.
        vars(model).update({**own, MARK: self})
        self._replaced = [*own, MARK]
        self._forget_functions()

    def _forget_functions(self) -> None:
        vars(self.model).update(dict.fromkeys(f"{kind}_function" for kind in KINDS))

    def _make_function(self, kind: str, force: bool = False) -> Loop:
        name = f"{kind}_function"
        if force or not isinstance(getattr(self.model, name), Loop):
            require_shardable(self.model)
            vars(self.model)[name] = Loop(self, kind)
        return vars(self.model)[name]  # type: ignore[no-any-return]

    @staticmethod
    def _wrapped(plain: Callable[..., Any], own: Callable[..., Any]) -> Any:
        return functools.wraps(plain)(functools.partial(own, plain))

    def _fit(self, plain: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return Run(self.model, self._cluster, by_name(plain, args, kwargs)).fit(plain)

    def _save(self, plain: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Keras writes over the earlier file as it reads, so a worker must not fail it halfway."""
        if self._shards:
            self._shards.gather()
        return plain(*args, **kwargs)
