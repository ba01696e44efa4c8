"""What graphshard raises. Each message names the cause."""

from typing import Any


class Error(Exception):
    """The base of graphshard's exceptions."""


class ModelError(Error):
    """A model, file or plan that cannot be handled."""


class UsageError(Error, ValueError):
    """Options that make no sense, whatever the model."""


class DeviceError(Error, RuntimeError):
    """The process lacks devices that a model needs."""


class CallError(Error, RuntimeError):
    """A call of a StableHLO model has failed, as one of the original would."""


class VerificationError(Error):
    """Two models differ, or cannot be shown to agree. `report` has the details."""

    def __init__(self, message: str, report: Any = None) -> None:
        super().__init__(message)
        self.report = report
