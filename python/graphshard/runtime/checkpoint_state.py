"""The file in which TensorFlow lists a folder's checkpoints: a CheckpointState, as text."""

import codecs
import os
import re
from pathlib import Path

from graphshard.errors import UsageError

STATE_FILE = "checkpoint"
LATEST, ALL = "model_checkpoint_path", "all_model_checkpoint_paths"
TIMES, KEPT = "all_model_checkpoint_timestamps", "last_preserved_timestamp"
FIELD = re.compile(
    rb"""(?:\s|#.*)*(?:(\w+)\s*:\s*("(?:[^"\\\n]|\\.)*"|'(?:[^'\\\n]|\\.)*'|[\d.eE+-]+)|\Z)"""
)


def read_state(folder: Path) -> dict[str, list[str]]:
    file = folder / STATE_FILE
    state: dict[str, list[str]] = {name: [] for name in (LATEST, ALL, TIMES, KEPT)}
    text = file.read_bytes().removeprefix(codecs.BOM_UTF8) if file.is_file() else b""
    field = None if file.is_dir() else FIELD.match(text)
    while field and field[1] and (name := field[1].decode()) in state:
        spelt = field[2][1:-1] if name in (LATEST, ALL) else field[2]
        state[name].append(os.fsdecode(codecs.escape_decode(spelt)[0]))
        field = FIELD.match(text, field.end())
    if not field or field[1]:
        raise UsageError(
            f"{file} is not TensorFlow's list of checkpoints, and would be replaced by it; move "
            "it, or save into another folder"
        )
    return state


def quoted(name: str) -> str:
    return '"' + re.sub(r"""["'\\\n]""", lambda c: f"\\{ord(c[0]):03o}", name) + '"'


def state_text(state: dict[str, list[str]], latest: Path) -> str:
    """With relative paths, so that the folder may move."""
    folder = latest.parent
    names = [Path(path).name if Path(path).parent == folder else path for path in state[ALL]]
    # A list with times is a CheckpointManager's, which would in time delete what is added to it.
    if not state[TIMES]:
        present = (n for n in names if Path(folder, f"{n}.index").exists() or (folder / n).exists())
        names = [*(name for name in present if name != latest.name), latest.name]
    fields = state | {LATEST: [quoted(latest.name)], ALL: list(map(quoted, names))}
    return "".join(f"{name}: {value}\n" for name, values in fields.items() for value in values)
