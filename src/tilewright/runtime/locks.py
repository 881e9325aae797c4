"""A lock that a forked child can take, though another thread of its parent held it."""

import os
import threading

#: Windows has no fork.
at_fork = getattr(os, "register_at_fork", lambda **_: None)


_process = os.getpid()


def _after_fork() -> None:
    global _process
    _process = os.getpid()


at_fork(after_in_child=_after_fork)


def process() -> int:
    """Its id, with no call of the system."""
    return _process


class ForkSafeLock:
    def __init__(self) -> None:
        self._by_process: dict[int, threading.RLock] = {}

    def __enter__(self) -> None:
        (self._by_process.get(_process) or self._by_process.setdefault(_process, threading.RLock())).acquire()

    def __exit__(self, *_: object) -> None:
        self._by_process[_process].release()
