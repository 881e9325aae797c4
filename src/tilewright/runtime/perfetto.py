"""Writes what each thread did and when, in the JSON form that Perfetto opens."""

import json
import os
from collections.abc import Iterable
from typing import Any, NamedTuple

from tilewright.errors import FileError
from tilewright.runtime.files import as_path, replacing
from tilewright.runtime.places import without_folders


class Slice(NamedTuple):
    process: str
    track: str
    name: str
    #: In seconds.
    start: float
    length: float
    details: dict[str, Any]


def write_slices(path: str | os.PathLike[str], slices: Iterable[Slice]) -> None:
    events: list[dict[str, Any]] = []
    processes, tracks = dict[str, int](), dict[tuple[str, str], int]()
    for process, track, name, start, length, details in slices:
        if process not in processes:
            processes[process] = len(processes) + 1
            events.append({"ph": "M", "name": "process_name", "pid": processes[process], "args": {"name": process}})
        ids = {"pid": processes[process], "tid": tracks.get((process, track), len(tracks) + 1)}
        if (process, track) not in tracks:
            tracks[process, track] = ids["tid"]
            events.append({"ph": "M", "name": "thread_name", "args": {"name": track}} | ids)
        events.append({"ph": "X", "name": name, "args": details, "ts": start * 1e6, "dur": length * 1e6} | ids)
    try:
        with replacing(as_path(path)) as new:
            new.write_text(without_folders(json.dumps({"traceEvents": events, "displayTimeUnit": "ns"})))
    except OSError as error:
        raise FileError(f"cannot write {path}: {error.strerror}") from error
