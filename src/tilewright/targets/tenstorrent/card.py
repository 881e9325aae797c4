"""Runs a program through ttnn, by importing the same Python that `emit` writes."""

import importlib.util
import itertools
import linecache
import os
import sys
import traceback
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any, cast

from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp

from tilewright.errors import DeviceError, ExecutionError
from tilewright.ir.functions import MAIN, rebuilt
from tilewright.ir.locations import at
from tilewright.ir.text import to_text
from tilewright.runtime.arrays import Array, as_numpy, as_torch, dense
from tilewright.runtime.locks import ForkSafeLock
from tilewright.runtime.watch import Watch
from tilewright.runtime.weights import Weight, read
from tilewright.targets.cpu.host import cached_for_host, load
from tilewright.targets.tenstorrent.emit.source import ModelFile

HOW_TO_GET_TTNN = (
    "ttnn has wheels for Linux with Python 3.10 or 3.12: in such an environment, pip install ttnn==0.81.1 torch"
)
_serial_numbers = itertools.count()
TURN = ForkSafeLock()  # a card has one queue


def has_card() -> bool:
    """Tenstorrent's own simulator counts as a card."""
    present = any(Path("/dev/tenstorrent").glob("[0-9]*")) or bool(os.environ.get("TT_METAL_SIMULATOR"))
    return present and importlib.util.find_spec("ttnn") is not None


def require_ttnn() -> None:
    if "ttnn" not in sys.modules and not all(map(importlib.util.find_spec, ("ttnn", "torch"))):
        raise DeviceError(f'device="ttnn" needs the packages ttnn and torch\n  hint: {HOW_TO_GET_TTNN}')


class _Prepared(list[Any]):
    """The results of one preparation."""


class _Card:
    """The open device, which a process's programs share. It closes when the last of them is gone, or has failed."""

    def __init__(self, module: Any) -> None:
        self.device = device = module.open_device()
        self.trace_bytes: int = module.TRACE_REGION_BYTES
        self.mesh = getattr(module, "MESH", None)
        self.users: weakref.WeakSet[Any] = weakref.WeakSet()
        #: Programs over one model share what they upload, for as long as any of them holds it.
        self.prepared: weakref.WeakValueDictionary[Hashable, _Prepared] = weakref.WeakValueDictionary()
        weakref.finalize(self, sys.modules["ttnn"].close_device, device)


_open: weakref.WeakValueDictionary[int, _Card] = weakref.WeakValueDictionary()


def shared_card(module: Any) -> _Card:
    """The mesh and the room for traces are fixed when a card is opened. If they change, the others upload again."""
    mesh = getattr(module, "MESH", None)
    if 0 in _open and (_open[0].trace_bytes < module.TRACE_REGION_BYTES or _open[0].mesh != mesh):
        for other in list(_open[0].users):
            other._leave()
    return _open.get(0) or _open.setdefault(0, _Card(module))


def make_way(card: _Card, user: object) -> None:
    """Releases other programs' traces, whose replays would overwrite what this one allocates."""
    for other in card.users:
        if other is not user and hasattr(other._model, "release"):
            other._model.release()


def executed(text: str) -> Any:
    module = ModuleType("model")
    module.__file__ = f"<emitted {next(_serial_numbers)}>/model.py"
    linecache.cache[module.__file__] = (len(text), None, text.splitlines(True), module.__file__)
    exec(compile(text, module.__file__, "exec"), vars(module))
    return module


def _compiled(function: func.FuncOp, threads: int | None) -> Callable[..., Any]:
    """It takes and gives torch's tensors, as the host's other functions do."""
    alone = ModuleOp([rebuilt(function.clone(), MAIN, [])])
    code = load(cached_for_host(to_text(alone, generic=True), lambda: alone), threads)

    def call(*tensors: Any) -> Any:
        results = tuple(map(as_torch, code({n: dense(as_numpy(x)) for n, x in enumerate(tensors)}, {})))
        return results if len(results) > 1 else results[0]

    return call


def imported(source: ModelFile, threads: int | None = None) -> Any:
    require_ttnn()
    module = executed(source.text)
    vars(module).update({each.sym_name.data: _compiled(each, threads) for each in source.sparse})
    return module


class OnCard:
    """Called as an `Executable` is."""

    def __init__(self, source: ModelFile, threads: int | None = None) -> None:
        self._source, self.module = source, imported(source, threads)
        self._model: Any = None
        self._card: _Card | None = None
        self._watch, self._stamps = Watch(), dict[str, Hashable]()
        self._release: Callable[[], object] = tuple
        self._held: dict[tuple[str, ...], _Prepared] = {}
        # Through a proxy, so that the card closes as soon as the program is dropped.
        shared = partial(OnCard._shared, cast(OnCard, weakref.proxy(self)))
        self.module.PREPARATIONS = [(partial(shared, *each), *each[1:]) for each in self.module.PREPARATIONS]

    def _shared(self, prepare: Any, names: tuple[str, ...], made: tuple[str, ...], *arguments: Any) -> _Prepared:
        assert self._card is not None
        key = self._source.fingerprints[prepare.__name__], *(self._stamps[name] for name in names)
        self._held.pop(made, None)  # what is stale goes before its replacement is made
        found = self._card.prepared.get(key)
        self._held[made] = self._card.prepared[key] = _Prepared(prepare(*arguments)) if found is None else found
        return self._held[made]

    def _join(self) -> None:
        self._card = shared_card(self.module)
        self._card.users.add(self)
        self._model = self.module.Model(self._card.device, {})
        if hasattr(self._model, "release"):
            self._release = weakref.finalize(self, self._model._traces.release)

    def _fetch(self) -> None:
        if hasattr(self._model, "sync"):
            self._model.sync()

    def sync(self) -> None:
        """Writes the state that the card keeps into the weights that it came from."""
        with TURN, self._explaining():
            self._fetch()

    def _leave(self) -> None:
        with suppress(Exception):  # the card may have failed
            self._fetch()
        with suppress(Exception):
            self._release()
        if self._card is not None:
            self._card.users.discard(self)
        self._model, self._stamps, self._held = None, {}, {}
        self._card = None

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            frames = traceback.walk_tb(error.__traceback__)
            lines = [line for frame, line in frames if frame.f_globals is vars(self.module)]
            traceback.clear_frames(error.__traceback__)  # they hold tensors of the device
            if isinstance(error, ExecutionError):  # from a sparse kernel
                raise
            if isinstance(error, IndexError) or _is_assertion(error):
                raise ExecutionError(str(error)) from None
            self._leave()
            if not isinstance(error, Exception):
                raise
            op = self._source.op_at(lines)
            culprit = op.name + at(op.location) if op else "the card"
            raise DeviceError(f"{culprit} failed: {gist(str(error))}") from error

    def __call__(self, arguments: Mapping[int, Array], weights: Mapping[int, Weight]) -> Sequence[Array]:
        names = self._source.arguments
        with TURN, self._explaining():
            if self._card is None:
                self._join()
            assert self._card is not None
            make_way(self._card, self)
            for position, stamp in self._watch.stamps(weights).items():
                if self._stamps.get(names[position]) != stamp:
                    self._model.weights[names[position]] = as_writable(read(weights[position]))
                    self._stamps[names[position]] = stamp
            given = self._model.weights | {names[position]: as_writable(array) for position, array in arguments.items()}
            return [as_numpy(result) for result in self._model.run(given)]


def _is_assertion(error: BaseException) -> bool:
    """Whether the emitted ``assert_true`` raised it. ttnn's own failures are of the same type."""
    return traceback.extract_tb(error.__traceback__)[-1].name == "assert_true"


def as_writable(array: Array) -> Any:
    return as_torch(array if array.flags.writeable else array.copy())


def gist(message: str) -> str:
    """ttnn's message, without its C++ backtrace."""
    return " ".join(message.partition("backtrace:")[0].rpartition("info:")[2].split())[:600]
