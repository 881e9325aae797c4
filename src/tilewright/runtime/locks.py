"""A lock that a forked child can take, though another thread of its parent held it."""

import os
import threading

#: Windows has no fork.
at_fork = getattr(os, "register_at_fork", lambda **_: None)


class ForkSafeLock:
    def __init__(self) -> None:
        self._by_process: dict[int, threading.RLock] = {}

    def __enter__(self) -> None:
        (self._by_process.get(pid := os.getpid()) or self._by_process.setdefault(pid, threading.RLock())).acquire()

    def __exit__(self, *_: object) -> None:
        self._by_process[os.getpid()].release()
