"""Refuses the places from which a call of a sharded model would silently go wrong."""

import sys
from collections.abc import Collection
from typing import Any

import tensorflow as tf
from tensorflow.python.framework import auto_control_deps_utils
from tensorflow.python.ops import control_flow_util

from graphshard.devices import all_nodes
from graphshard.errors import UsageError

SAVE_REFUSAL = (
    "graphshard: it calls a model that is already sharded, whose state would not be saved with it. "
    "Build on the original model, and shard the result"
)
TABLE_WRITES = ("LookupTableInsert", "LookupTableRemove", "LookupTableImport")
# Keras's loops, and the attributes of a model that a sharded function cannot stand in for.
KERAS_LOOPS = {
    **dict.fromkeys(("fit", "train_on_batch"), ("train_step", "train_function")),
    **dict.fromkeys(("evaluate", "test_on_batch"), ("test_step", "test_function")),
    **dict.fromkeys(("predict", "predict_on_batch"), ("predict_function",)),
}


def refusal(message: str) -> UsageError:
    """It comes up through TensorFlow's or Keras's code, and so names its source."""
    error = UsageError(f"graphshard: {message}")
    vars(error)["ag_pass_through"] = True  # AutoGraph would give it another type.
    return error


def graphs_being_traced() -> list[Any]:
    """The innermost comes first."""
    graphs, graph = [], None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()
    while graph is not None and graph.building_function:
        graphs.append(graph)
        graph = graph.outer_graph
    return graphs


def forbid_saving_caller() -> None:
    """Makes tf.saved_model.save refuse the functions that are being traced, if any are."""
    for graph in graphs_being_traced():
        graph.mark_as_unsaveable(SAVE_REFUSAL)


def refuse_xla() -> None:
    if control_flow_util.GraphOrParentsInXlaContext(tf.compat.v1.get_default_graph()):
        raise refusal(
            "XLA cannot compile a call of a sharded model. Give the caller "
            "jit_compile=False, and the function that you shard jit_compile=True"
        )


def written_handles(graph: Any, tables: Collection[int]) -> set[int]:
    """The ids of the captured handles that a function's graph may write through."""
    written, writes_of = set(), {}
    for outer, inner in graph.captures:
        for op in inner.consumers() if inner.dtype == tf.resource else ():
            if op not in writes_of:
                writes_of[op] = auto_control_deps_utils.get_read_write_resource_inputs(op)[1]
            if inner in writes_of[op]:
                written.add(id(outer))
    if written.isdisjoint(tables):
        return written
    # TensorFlow takes a look-up for a write.
    nodes = all_nodes(graph.as_graph_def())
    writes_tables = any(node.op.startswith(TABLE_WRITES) for node in nodes)
    return written if writes_tables else written.difference(tables)


def refuse_shared_state(used: dict[int, str], written: Collection[int], tables: set[int]) -> None:
    """A caller's graph sees none of a sharded call's writes, and does not order its own with them.

    `used` has the names of the call's variables and tables, by the ids of their handles.
    """

    def check() -> None:
        own_writes = written_handles(graph, tables)
        for handle in (id(outer) for outer, _ in graph.captures):
            if handle in used and (handle in written or handle in own_writes):
                raise refusal(
                    f"this tf.function uses '{used[handle]}', and so does a sharded "
                    "model that it calls, and one of them changes it. Move that use into the "
                    "sharded function, or make the call outside tf.function"
                )

    for graph in graphs_being_traced()[-1:]:
        graph._add_scope_exit_callback(check)  # The use may come after the call.


def refuse_keras_loop(sharded: object, written: Collection[int]) -> None:
    """Keras's logs and callbacks read the model's own variables, which a sharded step leaves."""
    frame: Any = sys._getframe()
    while frame := frame.f_back:
        loop = frame.f_code.co_name
        if loop not in KERAS_LOOPS or "keras" not in str(frame.f_globals.get("__name__")):
            continue
        if not hasattr(model := frame.f_locals.get("self"), "train_step"):
            continue
        steps = [getattr(model, name, None) for name in KERAS_LOOPS[loop]]
        owners = [getattr(getattr(step, "func", None), "__self__", step) for step in steps]
        if any(owner is sharded for owner in owners) or changes_model(model, written):
            raise refusal(
                f"Keras's {loop}() cannot run a sharded step, as its logs and "
                "callbacks would not see what the step changes. Use graphshard.distribute(model), "
                "or call the step in a loop of your own"
            )


def changes_model(model: Any, written: Collection[int]) -> bool:
    owners = [model, *model.metrics] if written else []
    return any(id(variable.handle) in written for owner in owners for variable in owner.variables)
