"""Descriptions of Tenstorrent's chips. Grids vary with harvesting and firmware, so one can also be read."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, NamedTuple

from tilewright.errors import FileError, OptionError

ARCHITECTURES = ("wormhole_b0", "blackhole")
FORMAT_VERSION = 1


class Speeds(NamedTuple):
    hertz: float
    dram_bytes_per_second: float
    noc_bytes_per_cycle: int


SPEEDS = {"wormhole_b0": Speeds(1.0e9, 288e9, 32), "blackhole": Speeds(1.35e9, 512e9, 64)}
#: A read from DRAM starts at a multiple of this, and any other transfer at a multiple of `L1_ALIGNMENT`.
DRAM_ALIGNMENT, L1_ALIGNMENT = {"wormhole_b0": 32, "blackhole": 64}, 16
#: One Ethernet link between two chips, in each direction: 100 and 400 Gbit/s.
LINK_BYTES_PER_SECOND = {"wormhole_b0": 12.5e9, "blackhole": 50e9}
#: The multiplier's passes at each fidelity, and what one pass over two tiles takes.
PHASES, CYCLES_PER_MULTIPLY = {"lofi": 1, "hifi2": 2, "hifi3": 3, "hifi4": 4}, 16
#: The significant bits of each register that the multiplier takes in its first pass, and in all.
SRCA_BITS, SRCB_BITS = (5, 10), (7, 11)


@dataclass(frozen=True)
class Chip:
    name: str
    architecture: str
    #: The worker cores.
    columns: int
    rows: int
    #: Of one core, less what the firmware reserves.
    l1_bytes: int
    dram_banks: int
    dram_bank_bytes: int

    @property
    def cores(self) -> int:
        return self.columns * self.rows

    @property
    def dram_bytes(self) -> int:
        return self.dram_banks * self.dram_bank_bytes

    def to_json(self) -> dict[str, Any]:
        return {"version": FORMAT_VERSION} | vars(self)


BOARDS = {
    "n150": Chip("n150", "wormhole_b0", 8, 8, 1_393_312, 12, 1_072_693_184),
    "p150": Chip("p150", "blackhole", 11, 10, 1_461_120, 8, 4_277_141_376),
}
#: The boards that have several chips: one of those, and their mesh. Dispatch takes a row of an n300's cores.
MESH_BOARDS = {"n300": (Chip("n300", "wormhole_b0", 8, 7, 1_393_312, 12, 1_072_693_184), (1, 2))}
TARGETS = BOARDS | {name: chip for name, (chip, _) in MESH_BOARDS.items()}


def _from_json(data: Any, source: str) -> Chip:
    if not isinstance(data, Mapping):
        raise OptionError(f"{source} must be a JSON object")
    if type(data.get("version", FORMAT_VERSION)) is not int:
        raise OptionError(f"{source} needs a whole number for version")
    if data.get("version", FORMAT_VERSION) != FORMAT_VERSION:
        raise OptionError(f"{source} has format version {data['version']}, which needs a newer Tilewright")
    kinds = {field.name: field.type for field in fields(Chip)}
    if unknown := sorted(map(str, set(data) - set(kinds) - {"version"})):
        raise OptionError(f"{source} has the key {unknown[0]}; the keys are: {', '.join(kinds)}")
    for key, kind in kinds.items():
        if type(data.get(key)) is not kind or (kind is int and data[key] < 1):
            raise OptionError(f"{source} needs {'a positive whole number' if kind is int else 'a string'} for {key}")
    if data["architecture"] not in ARCHITECTURES:
        raise OptionError(f"{source} needs one of these architectures: {', '.join(ARCHITECTURES)}")
    return Chip(**{key: data[key] for key in kinds})


def _from_file(path: Path) -> Chip:
    try:
        return _from_json(json.loads(path.read_bytes()), str(path))
    except OSError as error:
        raise FileError(f"cannot read the chip description {path}: {error.strerror}") from error
    except OptionError:
        raise
    except (ValueError, RecursionError) as error:
        raise FileError(f"the chip description {path} is not JSON: {error}") from error


def _from_device(device: Any) -> Chip:
    import ttnn

    grid, architecture = device.compute_with_storage_grid_size(), device.arch().name.lower()
    kinds = ttnn.BufferType.L1, ttnn.BufferType.L1_SMALL, ttnn.BufferType.DRAM
    l1, small, dram = (ttnn.get_memory_view(device, kind) for kind in kinds)
    l1_bytes = l1.total_bytes_per_bank + small.total_bytes_per_bank
    return Chip(architecture, architecture, grid.x, grid.y, l1_bytes, dram.num_banks, dram.total_bytes_per_bank)


def _is_file(target: Any) -> bool:
    return isinstance(target, os.PathLike) or (isinstance(target, str) and target.lower().endswith(".json"))


def is_description(target: Any) -> bool:
    return isinstance(target, Chip | Mapping) or _is_file(target) or hasattr(target, "compute_with_storage_grid_size")


def chip_for(target: Any) -> Chip:
    """From a board's name, a description, the path of one, or an open ``ttnn`` device."""
    if isinstance(target, Chip):
        return target
    if isinstance(target, Mapping):
        return _from_json(target, "the chip description")
    if is_description(target):
        return _from_file(Path(target)) if _is_file(target) else _from_device(target)
    if not isinstance(target, str) or target not in TARGETS:
        known = f"{', '.join(TARGETS)}, or a chip description in a .json file"
        raise OptionError(f"there is no card {target!r}; the cards are: {known}")
    return TARGETS[target]
