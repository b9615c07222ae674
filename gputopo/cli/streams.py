"""Keeps a closed or full standard stream from changing the exit status into a verdict."""

import io
import os
import sys
from typing import Any, TextIO

from gputopo.errors import GputopoError


def guard_streams() -> None:
    """A result that cannot be written is an error. A remark that cannot be written is dropped."""
    if sys.stdout is sys.__stdout__:
        sys.stdout = _guarded(sys.stdout, 1)
    if sys.stderr is sys.__stderr__:
        sys.stderr = _guarded(sys.stderr, 2)


def _guarded(stream: TextIO | None, descriptor: int) -> TextIO:
    if stream is None:
        # Take the number, or the next file to be opened would get what is written to it.
        os.dup2(os.open(os.devnull, os.O_RDONLY), descriptor)
    return io.TextIOWrapper(
        io.BufferedWriter(_GuardedFile(descriptor, "w", closefd=False)),
        stream.encoding if stream else "utf-8",
        errors="backslashreplace",
        line_buffering=descriptor == 2 or os.isatty(descriptor),
    )


class _GuardedFile(io.FileIO):
    has_failed = False

    def write(self, data: Any) -> int:
        try:
            return len(data) if self.has_failed else super().write(data)
        except OSError as error:
            self.has_failed = True
            if self.fileno() == 2:
                return len(data)
            raise GputopoError(
                f"Cannot write to standard output ({error.strerror}). Send it to a file with room."
            ) from None
