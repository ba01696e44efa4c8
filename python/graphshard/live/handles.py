"""Moves a variable between devices, so that all who hold its handle follow.

TensorFlow has no call for that. But the variable, its wrappers and every function that has
captured it share one Python tensor for the handle, and that can be pointed at another resource.
"""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf
from tensorflow.python import _pywrap_tensorflow_internal
from tensorflow.python.eager import context

from graphshard.capture.datasets import living_functions

HOST = "CPU:0"


@functools.cache
def pointer_reader() -> Callable[[Any], int] | None:
    """TensorFlow's own EagerTensor_Handle. Without it, nothing can be moved."""
    library = ctypes.PyDLL(_pywrap_tensorflow_internal.__file__)
    try:
        return ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.py_object)(
            ("_Z18EagerTensor_HandlePK7_object", library)
        )
    except AttributeError:
        return None


def exchange(first: Any, second: Any) -> None:
    """From now each of two eager tensors stands for what the other did."""
    read = pointer_reader()
    assert read
    count = type(first).__basicsize__ // ctypes.sizeof(ctypes.c_size_t)
    own, other = ((ctypes.c_size_t * count).from_address(id(x)) for x in (first, second))
    (at,) = (i for i in range(count) if (own[i], other[i]) == (read(first), read(second)))
    own[at], other[at] = other[at], own[at]


def new_handle(variable: Any) -> Any:
    """Of a variable like this one, without a value, wherever TensorFlow would now make that."""
    return tf.raw_ops.VarHandleOp(
        dtype=variable.dtype, shape=variable.shape, shared_name=context.anonymous_name()
    )


def is_on_gpu(handle: Any) -> bool:
    return bool(tf.DeviceSpec.from_string(handle.device).device_type == "GPU")


def held_by_datasets() -> set[int]:
    """The ids of handles that must not move: a dataset has its own copy, which would not follow."""
    return {id(x) for function in living_functions().values() for x in function.captured_inputs}


def move(handle: Any, spare: Any, dtype: Any) -> None:
    """The variable goes on in the resource of `spare`, which gets the emptied old one."""
    with tf.device(handle.device):
        has_value = bool(tf.raw_ops.VarIsInitializedOp(resource=handle))
        value = tf.raw_ops.ReadVariableOp(resource=handle, dtype=dtype) if has_value else None
    if has_value:
        with tf.device(spare.device):
            tf.raw_ops.AssignVariableOp(resource=spare, value=value)
    exchange(handle, spare)
    if has_value:
        with tf.device(spare.device):
            tf.raw_ops.AssignVariableOp(resource=spare, value=tf.zeros([0], dtype))
