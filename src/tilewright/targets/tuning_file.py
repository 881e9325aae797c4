"""The file of tuning results, by device and kernel. docs/tuning.md describes each version of the format."""

import hashlib
import json
import os
from itertools import count
from pathlib import Path
from typing import Any

import platformdirs

from tilewright.errors import FileError, warn
from tilewright.runtime.files import replacing

FORMAT, VERSION = "tilewright.tuning", 1
_LARGEST = 256 << 20
#: By fingerprint: the winning ``schedule`` if there is one, and the points that each of its ``searches`` has timed.
Kernels = dict[str, dict[str, Any]]


class _UnusableError(Exception):
    """Says what is wrong with the file, in words that follow its name."""


def location() -> Path:
    folder = os.environ.get("TILEWRIGHT_CACHE_DIR") or platformdirs.user_data_path("tilewright")
    return Path(os.environ.get("TILEWRIGHT_TUNING_FILE") or Path(folder) / "tuning.json")


def _checksum(devices: Any) -> str:
    """Of the data rather than the text, which an editor or a checkout may have reformatted."""
    return hashlib.sha256(json.dumps(devices, sort_keys=True).encode()).hexdigest()


def _is_well_formed(entry: Any) -> bool:
    def is_search(search: Any) -> bool:
        rows = (row for row in search["points"] if len(row) == len(search["knobs"]) + 1)
        return sum(all(type(n) is int for n in row[1:]) and row[0] > 0 for row in rows) == len(search["points"])

    return isinstance(entry.get("schedule", ""), str) and all(map(is_search, entry.get("searches", {}).values()))


def _read(path: Path) -> dict[str, Kernels]:
    try:
        if not path.exists():
            return {}
        if not path.is_file() or path.stat().st_size > _LARGEST:
            raise _UnusableError("is not a file of tuning results")
        data = json.loads(path.read_bytes())
        if not isinstance(data, dict) or data.get("format") != FORMAT:
            raise _UnusableError("is not a file of tuning results")
        if data["version"] > VERSION:
            raise _UnusableError(f"has format version {data['version']}, which needs a newer Tilewright")
        devices: dict[str, Kernels] = data["cpus"]
        entries = (entry for kernels in devices.values() for entry in kernels.values())
        if data["sha256"] != _checksum(devices) or not all(map(_is_well_formed, entries)):
            raise _UnusableError("is damaged: it does not match its checksum")
    except OSError as error:
        raise _UnusableError(f"cannot be read ({error.strerror})") from None
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise _UnusableError("is damaged, or is not a file of tuning results") from None
    return devices


def stored(device: str) -> Kernels:
    try:
        return _read(location()).get(device, {})
    except _UnusableError as reason:
        warn(f"{location()} {reason}; it is set aside, and the default schedules are used")
        return {}


def winners(device: str) -> dict[str, str]:
    return {key: entry["schedule"] for key, entry in stored(device).items() if "schedule" in entry}


def store(device: str, changes: Kernels) -> None:
    """Adds to what the file holds now, since another search may have written it meanwhile."""
    from filelock import FileLock

    path = location()
    try:
        if path.exists() and not path.is_file():
            raise FileError(f"cannot write tuning results to {path}, which is not a file")
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_name(f".{path.name}.lock")):
            try:
                devices = _read(path)
            except _UnusableError as reason:
                aside = next(new for n in count(1) if not os.path.lexists(new := Path(f"{path}.set-aside-{n}")))
                path.rename(aside)
                warn(f"{path} {reason}; it is kept as {aside.name}")
                devices = {}
            for key, change in changes.items():
                entry = devices.setdefault(device, {}).setdefault(key, {})
                entry |= change | {"searches": entry.get("searches", {}) | change.get("searches", {})}
            data = {"format": FORMAT, "version": VERSION, "sha256": _checksum(devices), "cpus": devices}
            with replacing(path) as new:
                new.write_text(json.dumps(data), encoding="utf-8")
    except OSError as error:
        raise FileError(f"cannot write tuning results to {path}: {error.strerror}") from error
