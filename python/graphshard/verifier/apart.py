"""Verifies in a process of its own, since simulated GPUs take the place of the real ones."""

import argparse
import pickle
import subprocess
import sys
from pathlib import Path

from graphshard.errors import Error, VerificationError
from graphshard.verifier.cli import start_tensorflow_quietly
from graphshard.verifier.report import Report
from graphshard.verifier.staging import StagedModel
from graphshard.xla.manifest import is_stablehlo_folder

START = (
    "import sys; sys.path[:] = sys.argv[2:]\n"
    "from graphshard.verifier.apart import answer; answer(sys.argv[1])"
)


def verify_apart(
    staged: tuple[StagedModel, StagedModel], options: argparse.Namespace, scratch: Path
) -> Report:
    """Only an output for GPUs needs that process."""
    from graphshard.verifier import verification
    from graphshard.verifier.inputs import read_arrays
    from graphshard.verifier.model import Model

    if is_stablehlo_folder(staged[1].folder) or not Model(staged[1]).is_for_gpus:
        return verification.verify(*staged, options, scratch)
    portable = argparse.Namespace(**vars(options) | {"inputs": read_arrays(options.inputs)})
    (scratch / "question").write_bytes(pickle.dumps((staged, portable)))
    status = subprocess.run([sys.executable, "-c", START, scratch, *sys.path]).returncode
    if status != 0:
        raise VerificationError(f"{staged[1].name}: its check ended with exit status {status}")
    found: Report | Error | str = pickle.loads((scratch / "answer").read_bytes())
    if isinstance(found, Error):
        raise found
    if isinstance(found, str):
        why = f"they need another process, which lacks the op {found}"
        return verification.verify(*staged, options, scratch, why_not_simulated=why)
    return found


def op_of_callers_own(staged: tuple[StagedModel, StagedModel]) -> str:
    """One that is from a library that the caller has loaded, or that calls the caller's Python."""
    from tensorflow.python.framework import op_def_registry

    from graphshard.devices import all_nodes
    from graphshard.verifier.model import Model

    for graph in (Model(model).meta.graph_def for model in staged):
        functions = {function.signature.name for function in graph.library.function}
        for op in sorted({str(node.op) for node in all_nodes(graph)} - functions):
            if "PyFunc" in op or op_def_registry.get(op) is None:
                return op
    return ""


def answer(folder: str) -> None:
    scratch = Path(folder)
    found: Report | Error | str
    try:
        start_tensorflow_quietly()
        from graphshard.verifier.verification import verify

        staged, options = pickle.loads((scratch / "question").read_bytes())
        found = op_of_callers_own(staged) or verify(staged[0], staged[1], options, scratch)
    except VerificationError as error:
        # Its subclasses cannot be unpickled.
        found = VerificationError(str(error), error.report)
    except Error as error:
        found = error
    (scratch / "answer").write_bytes(pickle.dumps(found))
