"""What a kernel's function declares. It runs as ordinary Python, once for each set of shapes."""

import sys
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any, NoReturn, TypeVar

from xdsl.dialects.builtin import LocationAttr

from tilewright.errors import KernelError
from tilewright.ir import ttkernel
from tilewright.ir.chips import L1_ALIGNMENT, PHASES, Chip
from tilewright.ir.diagnostics import diagnostic
from tilewright.ir.ttnn import ROW_MAJOR, TILE
from tilewright.kernels.formats import FORMATS
from tilewright.kernels.language.source import location_of
from tilewright.kernels.tensors import Paged

_F = TypeVar("_F", bound=Callable[..., Any])
_MOST_BUFFERS, _MOST_SEMAPHORES = {"wormhole_b0": 32, "blackhole": 64}, 16
MOST_TENSOR_BYTES, MOST_ELEMENTS = 2**31, 2**29


@dataclass(frozen=True, eq=False)
class Tensor(Paged):
    """An argument or a result of a kernel."""

    #: Which argument it is. None for a result.
    _position: int | None
    _location: LocationAttr

    def held_as(self, format: str | None = None, layout: str | None = None) -> "Tensor":
        """The same argument, converted on its way to the card. Threads may use it in one form only."""
        if self._position is None:
            raise _error("held_as is for an argument\n  hint: give empty() the result's format and layout")
        return _tensor(self.shape, format or self.format, layout or self.layout, self._position)


@dataclass(frozen=True, eq=False)
class CircularBuffer:
    format: str
    pages: int
    page_bytes: int
    _location: LocationAttr


class _OnEachCore:
    """It is a number only within a thread."""

    def _refuse(self, *_: object) -> NoReturn:
        raise _error("this differs from core to core, so only a thread can use its value")

    __bool__ = __index__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __floordiv__ = __mod__ = _refuse
    __hash__ = object.__hash__

    def __eq__(self, other: object) -> bool:
        return self._refuse() if isinstance(other, Integral) else self is other


@dataclass(frozen=True, eq=False)
class Semaphore(_OnEachCore):
    initial: int
    _location: LocationAttr


@dataclass(frozen=True, eq=False)
class RuntimeArg(_OnEachCore):
    _values: tuple[int, ...]


@dataclass(frozen=True)
class Inline:
    function: Callable[..., Any]

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        raise _error("a function that is marked @inline runs on a core, so only a thread can call it")


@dataclass
class Draft:
    """The kernel whose function is running."""

    chip: Chip
    grid: tuple[int, int] | None = None
    results: list[Tensor] = field(default_factory=list)
    buffers: list[CircularBuffer] = field(default_factory=list)
    semaphores: list[Semaphore] = field(default_factory=list)
    #: By kind: the function, and the settings of `ttkernel.Thread` that follow the kind.
    threads: dict[str, tuple[Callable[..., Any], tuple[Any, ...]]] = field(default_factory=dict)


DRAFT: ContextVar[Draft] = ContextVar("draft")


def _caller() -> LocationAttr:
    frame: Any = sys._getframe(1)
    while frame.f_globals is globals():
        frame = frame.f_back
    return location_of(frame.f_code.co_filename, frame.f_lineno)


def _error(message: str) -> KernelError:
    return diagnostic(KernelError, _caller(), message)


def _draft() -> Draft:
    if (draft := DRAFT.get(None)) is None:
        raise _error("this belongs in a function that is marked @kernel")
    return draft


def _require_whole(name: str, value: Any, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not least <= int(value) < 2**31:
        raise _error(f"{name} must be a whole number from {least} to 2**31 - 1, not {value!r}")
    return int(value)


def _require_format(name: Any) -> str:
    if not isinstance(name, str) or name not in FORMATS:
        raise _error(f"there is no format {name!r}; the formats are: {', '.join(FORMATS)}")
    if name == "e4m3" and _draft().chip.architecture != "blackhole":
        raise _error("only Blackhole has e4m3\n  hint: use lf8, or the target p150")
    return name


def _tensor(shape: Sequence[int], format: str, layout: str, position: int | None) -> Tensor:
    sizes = tuple(_require_whole("a size", size) for size in shape)
    x = Tensor(sizes, _require_format(format), layout, position, _caller())
    if layout not in (TILE, ROW_MAJOR):
        raise _error(f"a layout is {TILE} or {ROW_MAJOR}, not {layout!r}")
    if layout == ROW_MAJOR and FORMATS[format].block_bits:
        raise _error(f"{format} exists only in tiles")
    if x.pages * x.page_bytes >= MOST_TENSOR_BYTES:
        raise _error(f"a tensor of shape {list(x.shape)} is past the limit of 2 GiB")
    return x


def chip() -> Chip:
    """The target: its ``architecture``, ``columns``, ``rows`` and ``l1_bytes``."""
    return _draft().chip


def empty(shape: Sequence[int], format: str = "bf16", layout: str = TILE) -> Tensor:
    """A result, in DRAM. The kernel's function must return it."""
    _draft().results.append(x := _tensor(shape, format, layout, None))
    return x


def circular_buffer(format: str, pages: int, page_bytes: int | None = None) -> CircularBuffer:
    """A queue in the L1 of each core. By default a page is a tile."""
    draft, size = _draft(), FORMATS[_require_format(format)].tile_bytes if page_bytes is None else page_bytes
    if _require_whole("page_bytes", size) % L1_ALIGNMENT:
        raise _error(f"page_bytes must be a multiple of {L1_ALIGNMENT}, not {size}")
    if len(draft.buffers) == (most := _MOST_BUFFERS[draft.chip.architecture]):
        raise _error(f"a core of {draft.chip.name} has only {most} circular buffers")
    draft.buffers.append(CircularBuffer(format, _require_whole("pages", pages), int(size), _caller()))
    return draft.buffers[-1]


def semaphore(initial: int = 0) -> Semaphore:
    """A counter in the L1 of each core. In a thread it stands for its address."""
    if len((draft := _draft()).semaphores) == _MOST_SEMAPHORES:
        raise _error(f"a core has only {_MOST_SEMAPHORES} semaphores")
    draft.semaphores.append(Semaphore(_require_whole("initial", initial, 0), _caller()))
    return draft.semaphores[-1]


def grid(columns: int, rows: int = 1) -> None:
    """Runs the kernel on a rectangle of cores. Without this, or `share`, it runs on one."""
    draft, wanted = _draft(), (_require_whole("columns", columns), _require_whole("rows", rows))
    if draft.grid not in (None, wanted):
        raise _error("the grid is already set\n  hint: call grid once, before share and runtime_arg")
    if columns > draft.chip.columns or rows > draft.chip.rows:
        raise _error(f"{draft.chip.name} has {draft.chip.columns}×{draft.chip.rows} cores, not {columns}×{rows}")
    draft.grid = wanted


def runtime_arg(value: Callable[[int, int], int]) -> RuntimeArg:
    """An integer that is ``value(x, y)`` on the core (x, y)."""
    draft = _draft()
    columns, rows = draft.grid = draft.grid or (1, 1)
    cores = ((x, y) for y in range(rows) for x in range(columns))
    return RuntimeArg(tuple(_require_whole("a run-time argument", value(x, y), -(2**31)) for x, y in cores))


def share(count: int) -> tuple[RuntimeArg, RuntimeArg]:
    """Each core's first item, and how many it has, of ``count``. With no grid yet, it takes the cores that it needs."""
    draft, count = _draft(), _require_whole("count", count)
    across = min(count, draft.chip.columns)
    columns, rows = draft.grid = draft.grid or (across, min(-(-count // across), draft.chip.rows))
    each, rest = divmod(count, columns * rows)
    first = runtime_arg(lambda x, y: (y * columns + x) * each + min(y * columns + x, rest))
    return first, runtime_arg(lambda x, y: each + (y * columns + x < rest))


def _thread(
    kind: str, function: Any, math_fidelity: str = "hifi4", flags: Sequence[bool] = (False, False, True)
) -> Any:
    """``flags`` are those of `compute`, in its order. A thread that only moves data has their defaults."""
    if math_fidelity not in PHASES:
        raise _error(f"math_fidelity must be one of {', '.join(PHASES)}, not {math_fidelity!r}")

    def enter(function: _F) -> _F:
        threads = _draft().threads
        if kind in threads or (threads and ttkernel.SINGLE in (kind, *threads)):
            raise _error("a kernel has at most one reader, one compute and one writer, or else one single")
        threads[kind] = function, (math_fidelity, *map(bool, flags))
        return function

    return enter if function is None else enter(function)


def reader(function: _F) -> _F:
    """Marks the function that the first data-movement thread runs."""
    return _thread(ttkernel.READER, function)  # type: ignore[no-any-return]


def writer(function: _F) -> _F:
    """Marks the function that the second data-movement thread runs."""
    return _thread(ttkernel.WRITER, function)  # type: ignore[no-any-return]


def compute(
    function: Callable[[], None] | None = None,
    /,
    *,
    math_fidelity: str = "hifi4",
    fp32_dest_acc: bool = False,
    dst_full_sync: bool = False,
    configure: bool = True,
) -> Any:
    """Marks the function that the unpack, math and pack threads run.

    ``math_fidelity`` is hifi4, hifi3, hifi2 or lofi. ``fp32_dest_acc`` gives Dst 32 bits, and half as many tiles.
    ``dst_full_sync`` gives math all of Dst, so that it cannot overlap with pack. With ``configure=False`` no init or
    reconfiguration is inserted.
    """
    return _thread(ttkernel.COMPUTE, function, math_fidelity, (fp32_dest_acc, dst_full_sync, configure))


def single(
    function: Callable[[], None] | None = None,
    /,
    *,
    math_fidelity: str = "hifi4",
    fp32_dest_acc: bool = False,
    dst_full_sync: bool = False,
    configure: bool = True,
) -> Any:
    """Marks a function that reads, computes and writes, for the compiler to split. It takes `compute`'s settings."""
    return _thread(ttkernel.SINGLE, function, math_fidelity, (fp32_dest_acc, dst_full_sync, configure))


def inline(function: Callable[..., Any]) -> Inline:
    """Marks a function that threads may call."""
    return Inline(function)
