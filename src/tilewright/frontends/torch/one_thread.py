"""Changes to state that the whole process shares, made so that only the tracing thread sees them."""

import logging
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from types import FunctionType
from typing import Any
from unittest.mock import patch

from tilewright.runtime.locks import ForkSafeLock

#: Such changes do not nest across threads, so one thread at a time may trace.
TRACING = ForkSafeLock()
_ORIGINAL = "_tilewright_original"


class _ThisThread:
    """True on the thread that made it, until it is closed. It is also a filter of logs, and a pattern for warnings."""

    def __init__(self) -> None:
        self._thread: int | None = threading.get_ident()

    def __bool__(self) -> bool:
        return threading.get_ident() == self._thread

    def __or__(self, other: bool) -> bool:
        """`transformers` combines ``is_compiling()`` with other flags this way."""
        return bool(self) | other

    def __and__(self, other: bool) -> bool:
        return bool(self) & other

    __ror__, __rand__ = __or__, __and__

    def __enter__(self) -> "_ThisThread":
        return self

    def __exit__(self, *_: object) -> None:
        self._thread = None

    def filter(self, _: logging.LogRecord) -> bool:
        return not self

    def match(self, _: str) -> bool:
        return bool(self)


@contextmanager
def for_this_thread(original: Callable[..., Any], replacement: Callable[..., Any]) -> Iterator[Callable[..., Any]]:
    """A function to put in the original's place. Guards take it for the original."""
    with _ThisThread() as here:

        def either(*args: Any, **kwargs: Any) -> Any:
            return (replacement if here else original)(*args, **kwargs)

        setattr(either, _ORIGINAL, unpatched(original))
        yield either


@contextmanager
def patch_for_this_thread(owner: Any, name: str, replacement: Callable[..., Any]) -> Iterator[None]:
    with for_this_thread(getattr(owner, name), replacement) as either, patch.object(owner, name, either):
        yield


def unpatched(value: Any) -> Any:
    return getattr(value, _ORIGINAL, value) if type(value) is FunctionType else value


@contextmanager
def answering_true(function: Any, flag: str) -> Iterator[None]:
    """For a function that gives a flag among its globals. It stays the same object, since others have imported it."""
    code = compile(f"lambda: bool({flag})", function.__code__.co_filename, "eval").co_consts[0]
    with _ThisThread() as here:
        before = function.__code__, function.__globals__[flag]
        function.__code__, function.__globals__[flag] = code, here
        try:
            yield
        finally:
            function.__globals__[flag], function.__code__ = before[1], before[0]


@contextmanager
def quiet() -> Iterator[None]:
    """Torch logs pages of advice when a trace fails; our error says what matters."""
    loggers = [each for name, each in list(logging.root.manager.loggerDict.items()) if name.startswith("torch")]
    filters: Any = warnings.filters
    with _ThisThread() as here, ExitStack() as stack:
        for handler in {handler for each in loggers for handler in getattr(each, "handlers", ())}:
            handler.addFilter(here)
            stack.callback(handler.removeFilter, here)
        filters.insert(0, rule := ("ignore", here, Warning, None, 0))
        try:
            yield
        finally:
            with suppress(ValueError):
                filters.remove(rule)
