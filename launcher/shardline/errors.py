"""The exit codes of `train`, and the one error type for what a user can fix."""

from enum import IntEnum


class Exit(IntEnum):
    FINISHED = 0
    CRASHED = 1
    STOPPED = 75
    HOPELESS = 78


class UserError(Exception):
    """Running again cannot help. The message names the cause and the fix; the exit code is 78."""
