"""The package's exceptions. Each also derives from the built-in exception that callers would expect."""

import sys
import warnings


class Error(Exception):
    """The base class of the package's exceptions."""


class UsageError(Error, ValueError):
    """An argument is invalid."""


class FileError(Error, OSError):
    """A file or directory cannot be read, written or parsed."""


class OutputExistsError(FileError, FileExistsError):
    """The output file exists, and overwriting was not requested."""


class DeviceError(Error, RuntimeError):
    """A device is missing, unsupported or has failed."""


class OutOfMemoryError(Error, MemoryError):
    """The job needs more memory than is available."""


class NotFiniteError(Error, ArithmeticError):
    """The network overflowed or produced NaN."""


class ForkError(Error, RuntimeError):
    """The call needs threads that existed only in the process from which this one was forked."""


class TrainingError(Error, RuntimeError):
    """A training run cannot start or continue."""


class EngineWarning(UserWarning):
    """The call continues, but a file, some metadata or a device was skipped."""


def issue_warning(message: str) -> None:
    """Issues an `EngineWarning` that is attributed to the first caller outside this package."""
    frame, stack_level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__package__") == __package__:
        frame, stack_level = frame.f_back, stack_level + 1
    warnings.warn(message, EngineWarning, stacklevel=stack_level)
