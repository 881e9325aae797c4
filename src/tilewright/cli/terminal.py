"""Results go to stdout, and progress to stderr."""

import json
import math
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from tilewright.errors import Error


class Stopwatch:
    def __init__(self) -> None:
        self._start = time.perf_counter()

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self._start


@contextmanager
def step(doing: str, *, animated: bool = True) -> Iterator[Stopwatch]:
    """Shows that work is going on. Whatever the user's model prints meanwhile goes to stderr too."""
    console = Console(file=sys.stderr)
    with redirect_stdout(sys.stderr):
        if not (animated and console.is_terminal):
            print(f"{doing} ...", file=sys.stderr, flush=True)
            yield Stopwatch()
            return
        columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn()
        with Progress(*columns, console=console, transient=True) as progress:
            progress.add_task(doing)
            yield Stopwatch()


@contextmanager
def progress_bar() -> Iterator[Callable[[float, str], None]]:
    """Takes the share that is done, and words. It is drawn only when told, since an animation would take a core."""
    console, tenth = Console(file=sys.stderr), -1
    columns = BarColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    with Progress(
        *columns, console=console, transient=True, auto_refresh=False, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task("", total=1)

        def show(share: float, doing: str) -> None:
            nonlocal tenth
            bar.update(task, completed=share, description=doing, refresh=True)
            if not console.is_terminal and int(share * 10) != tenth:
                tenth = int(share * 10)
                print(f"{share:4.0%} {doing}", file=sys.stderr, flush=True)

        yield show


def error_text(error: Error) -> str:
    """A diagnostic begins with its place, and has the word "error" after that."""
    return str(error) if error.line else f"error: {error}"


def show_table(headings: Sequence[str], rows: Sequence[Sequence[str]], left: int = 1) -> None:
    """The first ``left`` columns are words, and the rest are figures."""
    table = Table(box=None, pad_edge=False)
    for position, heading in enumerate(headings):
        table.add_column(heading, justify="left" if position < left else "right", overflow="fold")
    for row in rows:
        table.add_row(*map(Text, row))
    Console(width=None if sys.stdout.isatty() else 200).print(table)


def show_json(data: Any) -> None:
    """JSON has no NaN or infinity, so they are null."""

    def finite(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: finite(each) for key, each in value.items()}
        if isinstance(value, list | tuple):
            return [finite(each) for each in value]
        return None if isinstance(value, float) and not math.isfinite(value) else value

    print(json.dumps(finite(data), indent=2))
