"""A further sharded SavedModel in a session, which works on the variables that are there."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import tensorflow as tf
from tensorflow.python.saved_model import loader_impl

from graphshard.devices import all_nodes
from graphshard.runtime.checkpoints import saver_of
from graphshard.runtime.places import OF_DEVICE

# The table in which a sharded model's seeded ops keep their places.
RANDOM_STREAMS = "graphshard/random_streams"


def rename_functions(graph: Any, prefix: str) -> None:
    """A graph has one library, in which an import has no scope."""
    names = {function.signature.name for function in graph.library.function}

    def renamed(name: str) -> str:
        return prefix + name if name in names else name

    def rename_in(attrs: Iterable[Any]) -> None:
        for attr in attrs:
            for function in [attr.func] if attr.HasField("func") else attr.list.func:
                function.name = renamed(function.name)
                rename_in(function.attr.values())

    for node in all_nodes(graph):
        node.op = renamed(node.op)
        rename_in(node.attr.values())
    for function in graph.library.function:
        function.signature.name = renamed(function.signature.name)
    for pair in graph.library.gradient:
        pair.function_name, pair.gradient_func = map(
            renamed, (pair.function_name, pair.gradient_func)
        )


class Addition:
    """No checkpoint of it is read: whoever calls it gives its variables their values."""

    def __init__(self, folder: Path, scope: str) -> None:
        self.scope, self._tags = scope, [tf.saved_model.SERVING]
        self._loader = loader_impl.SavedModelLoader(str(folder))
        self.meta = self._loader.get_meta_graph_def_from_tags(self._tags)
        rename_functions(self.meta.graph_def, f"{scope}_")

    @property
    def definitions(self) -> dict[str, Any]:
        """Its signatures, by the names that they have in the session."""
        definitions = {}
        for key, own in self.meta.signature_def.items():
            definition = definitions[f"{self.scope}/{key}"] = type(own)()
            definition.CopyFrom(own)
            for info in (*definition.inputs.values(), *definition.outputs.values()):
                info.name = f"{self.scope}/{info.name}"
        return definitions

    @property
    def saver(self) -> Any:
        own, names = saver_of(self.meta), ("filename_tensor", "save_tensor", "restore_op")
        return type(own)(
            **{f"{n}_name": f"{self.scope}/{getattr(own, f'{n}_name')}" for n in names}
        )

    def share(self, names: Mapping[str, str]) -> None:
        """Gives its variables these names in the session. What else it keeps stays its own."""
        for node in all_nodes(self.meta.graph_def):
            name = node.attr["shared_name"].s.decode() if "shared_name" in node.attr else ""
            if node.op == "VarHandleOp" or name == RANDOM_STREAMS:
                variable = name if name in names else OF_DEVICE.sub("", name)
                start = names.get(variable, f"graphshard:{self.scope}/{variable}")
                node.attr["shared_name"].s = (start + name.removeprefix(variable)).encode()

    def load(self, session: Any) -> None:
        with session.graph.as_default():
            tf.import_graph_def(self.meta.graph_def, name=self.scope)
        self._loader.run_init_ops(session, self._tags, self.scope)
