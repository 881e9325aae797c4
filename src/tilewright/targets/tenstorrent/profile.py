"""Reads the CSV that tt-metal's profiler writes of a card's run (``ops_perf_results_*.csv``)."""

import csv
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from tilewright.errors import FileError

CODE, DURATION = "OP CODE", "DEVICE KERNEL DURATION [ns]"
MOST_BYTES = 1 << 30
_MOST_TITLE_ROWS = 1000
#: The family of each kernel that our programs launch, by the start of its name. The first that matches counts.
FAMILIES = {
    "Matmul": "product",
    "Conv2d|OptimizedConv": "convolution",
    "Halo": "halo",
    "Pool2D": "pool",
    "Binary|Ternary|Where": "binary",
    "Unary": "unary",
    "Typecast": "typecast",
    "LayerNorm": "norm",
    "Softmax|MorehSoftmax": "softmax",
    "Reduce(?!Scatter)|FastReduce": "reduction",
    "Accumulation": "scan",
    "SDPA|ScaledDotProduct": "attention",
    "RotaryEmbedding": "rotary",
    "Embedding": "embedding",
    "Tilize": "tilize",
    "Untilize": "untilize",
    "Reshape": "reshape",
    "Permute|Transpose": "permute",
    "InterleavedToSharded|ShardedToInterleaved|PaddedSlice|SliceWrite|Move|Reshard": "shard",
    "Slice": "slice",
    "Concat": "concat",
    "Copy": "copy",
    "Repeat": "repeat",
    "FillPad": "fill",
    "Pad": "pad",
    "UpSample|Upsample": "upsample",
    "Gather": "gather",
}


def _folded(heading: str) -> str:
    """Only its letters and digits, in capitals, so that ``op_code`` and ``Op  Code`` are both `CODE`."""
    return re.sub(r"[\W_]+", "", heading).upper()


class Timing(NamedTuple):
    code: str
    seconds: float
    #: By their folded headings.
    cells: dict[str, str]

    def cell(self, heading: str) -> str:
        """Empty if the profile has no such column."""
        return self.cells.get(_folded(heading), "")

    @property
    def family(self) -> str | None:
        return next((family for start, family in FAMILIES.items() if re.match(start, self.code)), None)

    def shape(self, tensor: str) -> tuple[int, ...] | None:
        """Of ``INPUT_0``, ``OUTPUT_0`` and so on. A size reads ``32[19]``, padded and not; older files have one."""
        texts = (self.cell(f"{tensor}_{axis}_PAD[LOGICAL]") or self.cell(f"{tensor}_{axis}") for axis in "WZYX")
        found = [re.fullmatch(r"(?:\d+\[)?(\d{1,12})(?:\.0)?]?", text) for text in texts]
        return tuple(int(each[1]) for each in found if each) if all(found) else None


def _text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = (gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file).read(MOST_BYTES + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise FileError(f"cannot read the profile {path}: {getattr(error, 'strerror', None) or error}") from error
    if len(data) > MOST_BYTES:
        raise FileError(f"the profile {path} is over {MOST_BYTES >> 30} GiB; keep the rows of one call")
    return data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig", errors="replace")


def _headings(rows: Iterator[list[str]]) -> list[str] | None:
    """Reads up to and including their row."""
    with suppress(csv.Error):  # as with the wrong delimiter
        for row in islice(rows, _MOST_TITLE_ROWS):
            if {_folded(CODE), _folded(DURATION)} <= set(names := [*map(_folded, row)]):
                return names
    return None


def _rows(path: Path) -> Iterator[tuple[int, dict[str, str]]]:
    """A spreadsheet may have saved it with semicolons or tabs, and with lines above the headings."""
    text = _text(path)
    for delimiter in ",;\t|":
        reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
        if names := _headings(reader):
            try:
                for row in reader:
                    yield reader.line_num, dict(zip(names, map(str.strip, row), strict=False))
            except csv.Error as error:
                raise FileError(f"{path}:{reader.line_num}: {error}") from error
            return
    raise FileError(f"{path} is not a profile of tt-metal's: it needs the columns {CODE} and {DURATION}")


def _nanoseconds(text: str) -> float | None:
    """They are whole, so three digits after a mark are a spreadsheet's thousands."""
    if re.fullmatch(r"\d{1,3}([,.' \u00a0\u202f]\d{3})+", text):
        return float(re.sub(r"\D", "", text))
    return float(text.replace(",", ".")) if re.fullmatch(r"\d{1,20}([.,]\d*)?([eE]\+?\d\d?)?", text) else None


def read_profile(path: Path) -> list[Timing]:
    """The kernels of its first device, in order. Signposts and the host's rows have no duration, and are left out."""
    timings, (code, duration, device) = list[Timing](), map(_folded, (CODE, DURATION, "DEVICE ID"))
    for line, row in _rows(path):
        if (text := row.get(duration, "")).lower() in ("", "-", "nan", "n/a") or _folded(text) == duration:
            continue
        if (nanoseconds := _nanoseconds(text)) is None:
            raise FileError(f"{path}:{line}: {DURATION} is {text[:40]!r}, which is not a duration")
        if not timings or row.get(device) == timings[0].cells.get(device):
            timings.append(Timing(row.get(code, ""), nanoseconds * 1e-9, row))
    if not timings:
        raise FileError(f"{path} has no kernel with a duration")
    return timings
