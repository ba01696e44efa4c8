"""The cases of the differential test of the op tables; `language.py` says how to write one."""

from . import batched, elementwise, indexing, shapes, state, unsplit, windows  # noqa: F401
from .elementwise import plain_cases
from .language import CASES

__all__ = ["CASES", "plain_cases"]
