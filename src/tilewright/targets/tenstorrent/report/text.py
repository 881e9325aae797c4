"""The report for a terminal."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

_ROWS, _COLUMNS = 10, 64
_LEVELS = " ▁▂▃▄▅▆▇█"


def size(count: float) -> str:
    unit = max((each for each in range(4) if count >= 2 * 1024**each), default=0)
    return f"{count / 1024**unit:,.{min(unit, 1)}f} {('B', 'KiB', 'MiB', 'GiB')[unit]}"


def duration(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:,.2f} s"
    return f"{seconds * 1e3:.2f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.1f} µs"


def _printable(text: str) -> str:
    """A name must not steer the terminal."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def _table(title: str, aligned: str, rows: Sequence[Sequence[str]], total: int = 0) -> Iterator[str]:
    rows = [list(map(_printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    yield f"\n{title}"
    for row in rows:
        yield ("  " + "  ".join(f"{x:{side}{n}}" for x, side, n in zip(row, aligned, widths, strict=False))).rstrip()
    if total > _ROWS:
        yield f"  and {total - _ROWS:,} more; --json and --html have them all"


def _l1_over_time(facts: dict[str, Any]) -> str:
    levels, step = [0] * _COLUMNS, facts["estimated_seconds"] / _COLUMNS or 1
    for op in facts["ops"]:
        first, last = int(op["start_seconds"] / step), int((op["start_seconds"] + op["estimated_seconds"]) / step)
        for column in range(min(first, _COLUMNS - 1), min(last + 1, _COLUMNS)):
            levels[column] = max(levels[column], -(-8 * op["l1_bytes"] // max(facts["l1_capacity_bytes"], 1)))
    return "".join(_LEVELS[min(level, 8)] for level in levels)


def _summary(facts: dict[str, Any]) -> Iterator[str]:
    verdict = "Fits" if facts["fits"] else "Does not fit"
    yield _printable(f"{verdict} {facts['target']}, with the policy {facts['policy']}{' and traces' * facts['traced']}")
    total, bounds = facts["estimated_seconds"], facts["seconds_by_bound"]
    shares = ", ".join(f"{each / total:.0%} {bound}" for bound, each in bounds.items() if each > total / 200)
    yield f"  Time     {duration(total)} a call, estimated" + f": {shares}" * bool(shares)
    yield "  Ops      {device_ops:,} on the card, {host_ops:,} on the host, {round_trips:,} round trips".format(**facts)
    yield (
        f"  DRAM     {size(facts['dram_peak_bytes'])} of {size(facts['dram_capacity_bytes'])}, of which weights are "
        f"{size(facts['weight_bytes'])}; a call moves {size(facts['dram_bytes'])} of activations"
    )
    if math.prod(facts["mesh"]) > 1:
        (rows, columns), count = facts["mesh"], facts["collectives"]
        sent = f"{size(facts['collective_bytes'])} in {count:,} collective{'s' * (count != 1)}"
        yield f"  Mesh     {rows}×{columns} chips, with these figures for each; each sends {sent}"
    yield f"  L1       at most {size(facts['l1_peak_bytes'])} of {size(facts['l1_limit_bytes'])} a core"
    yield f"           |{_l1_over_time(facts)}| over time"
    if profile := facts.get("profile"):
        yield (
            f"  Profile  {profile['matched_kernels']:,} of {profile['kernels']:,} kernels found: measured "
            f"{duration(profile['measured_seconds'])}, estimated {duration(profile['kernel_seconds'])}"
        )
    yield from (f"  Note     {_printable(note)}" for note in facts["notes"])


def _by_kind(facts: dict[str, Any]) -> Iterator[str]:
    kinds: dict[str, list[dict[str, Any]]] = defaultdict(list)
    for op in facts["ops"]:
        kinds[op["op"]].append(op)

    def total(ops: list[dict[str, Any]], key: str = "estimated_seconds") -> float:
        return float(sum(op.get(key, 0) for op in ops))

    def cells(ops: list[dict[str, Any]]) -> list[str]:
        bounds = {bound: total([op for op in ops if op["bound"] == bound]) for bound in {op["bound"] for op in ops}}
        found = [op for op in ops if "measured_seconds" in op]
        measured = [duration(total(found, key)) if found else "" for key in ("kernel_seconds", "measured_seconds")]
        return [duration(total(ops)), max(sorted(bounds), key=bounds.__getitem__), *measured * ("profile" in facts)]

    headings = ["Estimated", "Bound by", *["Kernels", "Measured"] * ("profile" in facts)]
    rows = [[name, f"{len(ops):,}", *cells(ops)] for name, ops in sorted(kinds.items(), key=lambda x: -total(x[1]))]
    yield from _table("Time by kind of op", "<>><>>", [["Op", "Count", *headings], *rows[:_ROWS]], len(rows))
    slowest = sorted(facts["ops"], key=lambda op: -op["estimated_seconds"])[: _ROWS // 2]
    rows = [[op["op"], op["path"], op["place"], *cells([op])] for op in slowest]
    yield from _table("Slowest ops", "<<<><>>", [["Op", "Path", "Result in", *headings], *rows])


def _reasons(facts: dict[str, Any]) -> Iterator[str]:
    hoisted = Counter((op["op"], op["why"]) for op in facts["ops"] if op["runs_on"] == "host")
    widened = Counter((op["op"], op["why_f32"]) for op in facts["ops"] if op["why_f32"])
    for title, counts in ("On the host", hoisted), ("Kept in f32", widened):
        if counts:
            rows = [[f"{count:,} ×", *what] for what, count in counts.most_common(_ROWS)]
            yield from _table(title, "><<", rows, len(counts))
    if facts["policy"] != "dram" and (spills := sorted(facts["spills"], key=lambda each: -each["bytes"])):
        rows = [
            [size(each["bytes"]), op["op"], op["path"], "copied out: " * each["copied"] + each["why"]]
            for each, op in ((each, facts["ops"][each["op"]]) for each in spills[:_ROWS])
        ]
        yield from _table("Spilled to DRAM", "><<<", rows, len(spills))


def as_text(facts: dict[str, Any]) -> str:
    rows = [["Policy", "Estimated", "DRAM traffic", "L1 peak"]]
    for name, each in facts["policies"].items():
        figures = duration(each["estimated_seconds"]), size(each["dram_bytes"]), size(each["l1_peak_bytes"])
        rows.append([name + " *" * (name == facts["policy"]), *figures])
    compared = _table("Policies", "<>>>", rows)
    return "\n".join([*_summary(facts), *compared, *_by_kind(facts), *_reasons(facts)])
