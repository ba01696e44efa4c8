"""Feeds a loaded graph, and fetches from it."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.saved_model import utils_impl

from graphshard.runtime.sessions import callable_of

# An executor keeps only its first error, and a failing call cancels its neighbours before it ends.
LOST_ERROR = (
    "graphshard: an op failed, and TensorFlow reported a transfer that this cancelled in place of "
    "its error. That is in TensorFlow's log on the op's host, after 'OP_REQUIRES failed' or "
    "'aborting with status', unless TF_CPP_MIN_LOG_LEVEL hides it. The original gives it too"
)


def as_array(value: Any) -> np.ndarray[Any, Any]:
    value = value.numpy() if tf.is_tensor(value) else value
    # A scalar string comes as bytes, which NumPy would strip of trailing zeros.
    return np.asarray(value, object if isinstance(value, bytes) else None)


def components(values: Any) -> list[Any]:
    return list(tf.nest.flatten(values, expand_composites=True))


def tensor_names(infos: Mapping[str, Any]) -> dict[str, str]:
    """A signature's inputs or outputs by key; a composite one has a key for each component."""
    return {part: name for key in sorted(infos) for part, name in names_of(key, infos[key]).items()}


def names_of(key: str, info: Any) -> dict[str, str]:
    """In the order of `components`."""
    if info.HasField("coo_sparse"):
        parts = ("indices", "values", "dense_shape")
        return {f"{key}.{part}": getattr(info.coo_sparse, f"{part}_tensor_name") for part in parts}
    names = {key: info.name} if info.name else {}
    for position, component in enumerate(info.composite_tensor.components):
        names |= names_of(f"{key}.{position}", component)
    return names


class ShapeError(ValueError):
    def __init__(self, tensor: Any, array: Any) -> None:
        super().__init__(f"'{tensor.name}' takes the shape {tensor.shape}, not {array.shape}")
        self.tensor, self.sizes = tensor.name, tensor.shape.as_list()


def fitted_array(value: Any, tensor: Any) -> Any:
    """A callable checks neither the type nor the shape of what it is fed."""
    array = np.asarray(value, tensor.dtype.as_numpy_dtype)
    if not tensor.shape.is_compatible_with(array.shape):
        raise ShapeError(tensor, array)
    return array


class Step:
    """From a value for each feed to one for each fetch, which is None for an op."""

    def __init__(self, session: Any, feeds: Sequence[str], fetches: Sequence[str]) -> None:
        wanted = list(map(session.graph.as_graph_element, fetches))
        targets = [x.name for x in wanted if isinstance(x, tf.Operation)]
        # TensorFlow refuses to fetch what is fed.
        known = {*feeds, *targets}
        tensors = [name for name in dict.fromkeys(x.name for x in wanted) if name not in known]
        place = {name: i for i, name in enumerate([*feeds, *tensors])}
        self._places = [place.get(x.name) for x in wanted]
        self._run = callable_of(session, feeds, tensors, targets) if tensors or targets else None

    def __call__(self, *values: Any) -> list[Any]:
        try:
            found = [*values, *(self._run(*values) if self._run else ())]
        except tf.errors.CancelledError as error:
            if "RecvAsync is cancelled" not in error.message:
                raise
            raise tf.errors.CancelledError(None, None, LOST_ERROR) from error
        return [None if place is None else found[place] for place in self._places]


class Signature:
    """A signature as a step, for the inputs that `keys` name."""

    def __init__(self, session: Any, definition: Any, keys: Iterable[str]) -> None:
        def element(info: Any) -> Any:
            if info.name:
                return session.graph.as_graph_element(info.name)
            return utils_impl.get_tensor_from_tensor_info(info, session.graph)

        outputs = {key: element(info) for key, info in definition.outputs.items()}
        targets = [op for op in outputs.values() if isinstance(op, tf.Operation)]
        outputs = {k: v for k, v in outputs.items() if not isinstance(v, tf.Operation)}
        self.outputs = components(outputs)
        self.structure = tf.nest.map_structure(tf.type_spec_from_value, outputs)
        feeds = [name for key in keys for name in names_of(key, definition.inputs[key]).values()]
        self._step = Step(session, feeds, [x.name for x in (*self.outputs, *targets)])

    def __call__(self, *values: Any) -> list[Any]:
        """From the inputs' components to the outputs'."""
        return self._step(*values)[: len(self.outputs)]
