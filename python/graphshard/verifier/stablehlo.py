"""A StableHLO folder in the place of the rewritten model."""

import contextlib
from collections.abc import Iterator
from typing import Any

from tensorflow.core.protobuf import saved_model_pb2

from graphshard import errors
from graphshard.runtime.runner import Runner, open_jax_runner
from graphshard.verifier.model import Call, CallError, Model, Tensors
from graphshard.verifier.staging import StagedModel
from graphshard.xla.manifest import Manifest


class StablehloModel(Model):
    """It has no graph, so no op is unsafe, and what is in no checkpoint cannot be read."""

    def __init__(self, staged: StagedModel) -> None:
        self.name, self.folder = staged.name, staged.folder
        manifest = Manifest(self.folder)
        self.saved = saved_model_pb2.SavedModel()
        self.meta = self.saved.meta_graphs.add()
        for key, signature in manifest.signatures.items():
            described = self.meta.signature_def[key]
            for spec in signature.inputs:
                described.inputs[spec.key].name = spec.key
            for name in filter(None, signature.outputs):
                described.outputs[name].name = name
        self.signatures = dict(sorted(self.meta.signature_def.items()))
        self.is_sharded, self.is_for_gpus, self.moved = True, False, False
        self.devices = self.cpus = manifest.num_devices
        self.gpus = 0

    @contextlib.contextmanager
    def explaining_errors(self) -> Iterator[None]:
        yield

    def load(self, edited: Any, soft_placement: bool, closing: contextlib.ExitStack) -> Any:
        return closing.enter_context(contextlib.closing(open_jax_runner(self.folder)))

    def call(self, runner: Runner, call: Call) -> Tensors:
        try:
            return runner.run(call.signature, call.inputs)
        except (errors.CallError, errors.UsageError) as error:
            where = f"{self.name}: '{call.signature}' fails in step {call.step}"
            raise CallError(f"{where}: {error}", call) from error
