"""Variables, optimizers, lists and random numbers."""

import numpy as np
import tensorflow as tf
from tensorflow.python.framework import op_def_registry

from .indexing import Places
from .language import Calc, Distinct, F, I, Positive, Var, family, program, raw, row

OPTIMIZERS = (
    "Adadelta Adagrad AdagradDA AdagradV2 CenteredRMSProp Ftrl FtrlV2 "
    "KerasMomentum Momentum ProximalAdagrad ProximalGradientDescent RMSProp"
)
DENSE_OPTIMIZERS = "AdaMax Adam AdamWithAmsgrad AddSign GradientDescent PowerSign"
SPECIAL = {"lr_power": -0.5, "global_step": np.int64(3), "l1": 0.01, "mg": Var(F("k c+1", 0, 0.1))}
# A variable cannot be padded, so the kernels that refuse empty rows need a column on each device.
V = Var(Positive("k c+1"))


def optimizer(op, gradient):
    """Its operands follow from their names and types."""
    given = SPECIAL | {"grad": gradient, "delta": gradient, "indices": Distinct("2", "k")}
    inputs = op_def_registry.get(op).input_arg
    row(op, *(given.get(x.name, V if x.type == tf.resource else 0.3) for x in inputs))


family("variables")
program("VarHandleOp AssignVariableOp ReadVariableOp", lambda v: None, V)
row("VarIsInitializedOp VariableShape DisableCopyOnRead", V)
row(
    "AssignAddVariableOp AssignSubVariableOp", Var(I("k c", dtype="int64")), I("k c", dtype="int64")
)
for name in f"{OPTIMIZERS} {DENSE_OPTIMIZERS}".split():
    optimizer(f"ResourceApply{name}", F("k c+1"))
for name in OPTIMIZERS.split():
    optimizer(f"ResourceSparseApply{name}", F("2 c+1"))
row("ResourceGather", V, I("n 2", "k"), dtype=tf.float32)
row("ResourceGather", Var(F("k 5")), I("k 2", 5), dtype=tf.float32, batch_dims=1)
row("ResourceGatherNd", V, Places("n", "k"), dtype=tf.float32)
for name in ("Add", "Div", "Max", "Min", "Mul", "Sub"):
    row(f"ResourceScatter{name}", V, I("3 2", "k"), Positive("3 2 c+1"))
row("ResourceScatterUpdate", V, Distinct("2", "k", "int64"), F("2 c+1"))
row("ResourceScatterAdd", V, I("3", "k"), 1.5)
row(
    "ResourceScatterNdAdd ResourceScatterNdMax ResourceScatterNdMin ResourceScatterNdSub",
    V,
    Places("3", "k"),
    F("3 c+1"),
)
row("ResourceScatterNdUpdate", V, Places("3", "k c", True), F("3"))
row("ResourceStridedSliceAssign", Var(F("5 c")), [1], [4], [2], F("2 c"))
program("RngReadAndSkip", raw("RngReadAndSkip"), Var(I("3", dtype="int64")), 1, np.uint64(5))
program(
    "ResourceCountUpTo", raw("ResourceCountUpTo", limit=99, T=tf.int64), Var(I("", dtype="int64"))
)


def destroyed(x):
    scope = tf.compat.v1.get_default_graph().get_name_scope()
    handle = tf.raw_ops.VarHandleOp(dtype=x.dtype, shape=x.shape, shared_name=f"{scope}/doomed")
    with tf.control_dependencies([raw("AssignVariableOp")(handle, x)]):
        gone = raw("DestroyResourceOp")(handle)
    with tf.control_dependencies([gone]):
        return raw("VarIsInitializedOp")(handle)


program("DestroyResourceOp", destroyed, F("k c"))

family("random")
SHAPE, SEED = Calc("[n, 3]"), np.int64([5, -7])
STREAM = np.uint64([9]), np.uint64([2**64 - 2, 4]), 1
DRAWN = {"result": "n 3", "exact": True}
for dtype in (tf.float32, tf.float64, tf.float16):
    row(
        "RandomStandardNormal RandomUniform TruncatedNormal",
        SHAPE,
        dtype=dtype,
        seed=3,
        seed2=4,
        **DRAWN,
    )
    row(
        "StatelessRandomNormal StatelessRandomUniform StatelessTruncatedNormal",
        SHAPE,
        SEED,
        dtype=dtype,
        **DRAWN,
    )
    row(
        "StatelessRandomNormalV2 StatelessRandomUniformV2 StatelessTruncatedNormalV2",
        SHAPE,
        *STREAM,
        dtype=dtype,
        **DRAWN,
    )
row("StatelessMultinomial", F("n 7"), 5, SEED, exact=True)
for integer in (np.int32, np.int64):
    bounds = integer(-5), integer(1000)
    row("RandomUniformInt", SHAPE, *bounds, seed=-3, seed2=4, **DRAWN)
    row("StatelessRandomUniformInt", SHAPE, SEED, *bounds, **DRAWN)
    row("StatelessRandomUniformIntV2", SHAPE, *STREAM, *bounds, **DRAWN)
    row("StatelessRandomUniformFullInt", SHAPE, SEED, dtype=integer, **DRAWN)
    row("StatelessRandomUniformFullIntV2", SHAPE, *STREAM, dtype=integer, **DRAWN)
row(
    "RandomUniform",
    Calc("[1, n, 5]"),
    dtype=tf.bfloat16,
    seed=0,
    seed2=4,
    result="1 n 5",
    exact=True,
)

family("collections")
FLOATS = {"element_dtype": tf.float32}


def lists(x, y):
    shape = tf.shape(y)
    pushed = raw("TensorListPushBack")(raw("EmptyTensorList", **FLOATS)(shape, -1), y)
    reserved = raw("TensorListSetItem")(raw("TensorListReserve", **FLOATS)(shape, 3), 1, y)
    made = raw("TensorListResize")(raw("TensorListFromTensor")(x, shape), 4)
    return (
        raw("TensorListPopBack", **FLOATS)(pushed, shape)[1],
        raw("TensorListStack", **FLOATS)(reserved, shape),
        raw("TensorListGetItem", **FLOATS)(made, 2, shape),
        raw("TensorListGather", **FLOATS)(made, [3, 0], shape),
        raw("TensorListLength")(made),
        raw("TensorListElementShape", shape_type=tf.int32)(made),
    )


def scattered_lists(x):
    shape = tf.shape(x)[1:]
    first = raw("TensorListScatter")(x, [2, 0, 1], shape)
    second = raw("TensorListScatterIntoExistingList")(
        raw("TensorListScatterV2")(x, [4, 0, 1], shape, 5), x, [1, 2, 3]
    )
    return [raw("TensorListStack", **FLOATS)(made, shape) for made in (first, second)]


def optionals(x):
    full = raw("OptionalFromValue")(x)
    value = raw("OptionalGetValue", output_types=[x.dtype], output_shapes=[x.shape])(full)
    return value, raw("OptionalHasValue")(full), raw("OptionalHasValue")(raw("OptionalNone")())


def arrays(x, y):
    handle, flow = raw("TensorArrayV3", dtype=x.dtype, clear_after_read=False)(4)
    flow = raw("TensorArrayWriteV3")(
        handle, 3, y, raw("TensorArrayScatterV3")(handle, [0, 1, 2], x, flow)
    )
    twin, twin_flow = raw("TensorArrayGradV3", source="g")(handle, flow)
    twin_flow = raw("TensorArrayWriteV3")(twin, 1, y, twin_flow)
    results = (
        raw("TensorArrayGatherV3", dtype=x.dtype)(handle, [3, 1], flow),
        raw("TensorArrayReadV3", dtype=x.dtype)(twin, 1, twin_flow),
        raw("TensorArraySizeV3")(handle, flow),
    )
    with (
        tf.control_dependencies(results),
        tf.control_dependencies([raw("TensorArrayCloseV3")(handle)]),
    ):
        return [tf.identity(r) for r in results]


def stacks(x):
    handle = raw("StackV2", elem_type=x.dtype)(-1)
    with tf.control_dependencies([raw("StackPushV2")(handle, x)]):
        popped = raw("StackPopV2", elem_type=x.dtype)(handle)
    with tf.control_dependencies([popped]), tf.control_dependencies([raw("StackCloseV2")(handle)]):
        return tf.identity(popped)


def each(prefix, names):
    return " ".join(prefix + name for name in names.split())


program(
    "EmptyTensorList "
    + each(
        "TensorList",
        "PushBack PopBack Reserve SetItem Stack FromTensor Resize GetItem Gather Length "
        "ElementShape",
    ),
    lists,
    F("3 n c"),
    F("n c"),
)
program(
    each("TensorListScatter", "V2 IntoExistingList") + " TensorListScatter",
    scattered_lists,
    F("3 n c"),
)
program(each("Optional", "FromValue GetValue HasValue None"), optionals, F("n c"))
program(
    each("TensorArray", "V3 WriteV3 ScatterV3 GradV3 GatherV3 ReadV3 SizeV3 CloseV3"),
    arrays,
    F("3 n c"),
    F("n c"),
)
program(each("Stack", "V2 PushV2 PopV2 CloseV2"), stacks, F("n c"))
