"""The report's data, read from the checker's replay of the finished program."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache
from itertools import accumulate
from typing import Any

from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation

from tilewright.errors import OptionError
from tilewright.ir import ttnn
from tilewright.ir.definition import decode
from tilewright.ir.functions import entries
from tilewright.ir.host import REASON, WHY_F32
from tilewright.ir.ttnn import DRAM, held_of
from tilewright.ir.types import spec_of
from tilewright.options import ONE_CHIP
from tilewright.targets.tenstorrent.buffers import RESULT, DeviceLaunch, l1_capacity
from tilewright.targets.tenstorrent.choices import l1_limit
from tilewright.targets.tenstorrent.cost import FIT, dispatch_seconds, estimate, hoisted_ops, host_seconds, op_seconds
from tilewright.targets.tenstorrent.demands.table import UNKNOWN
from tilewright.targets.tenstorrent.memory.apply import NOTE
from tilewright.targets.tenstorrent.memory.checker import Launch, replay
from tilewright.targets.tenstorrent.memory.lifetimes import buffer_of, is_view
from tilewright.targets.tenstorrent.memory.policies import HEURISTICS
from tilewright.targets.tenstorrent.memory.read import name_of
from tilewright.targets.tenstorrent.options import CardOptions
from tilewright.targets.tenstorrent.pipeline import plan_memory
from tilewright.targets.tenstorrent.profile import Timing
from tilewright.targets.tenstorrent.summary import summary_of

VERSION = 1
_UNKNOWN = "what ttnn allocates for it cannot be predicted, so all of L1 is counted"
#: How many kernels in a row either side may have that the other lacks, and how many ends of a call are tried.
_GAP, _ENDS = 12, 8
# A profile gives these the width that the model does.
_SHAPED = ("product", "convolution", "binary", "unary", "norm", "softmax", "attention")
_SKIPS = sorted(((a, b) for a in range(_GAP) for b in range(_GAP)), key=sum)


def _agree(kernel: DeviceLaunch, timing: Timing) -> bool:
    family = "unary" if kernel.family == "transcendental" else kernel.family
    if family != timing.family:
        return False
    shape = timing.shape("OUTPUT_0") if family in _SHAPED else None
    return not shape or not kernel.writes or 0 <= shape[-1] - kernel.writes.shape[-1] < 32


def _match_profile(launches: Sequence[Launch], timings: Sequence[Timing]) -> dict[int, float]:
    """The measured seconds of each launch that was found, by its number.

    A profile names no ops of ours, so kernels are matched in order. The last call counts, since the first compiles.
    """
    kernels = [(n, each.kernel) for n, each in enumerate(launches) if each.kernel and not each.kernel.is_transfer]
    kernels = [each for each in kernels if each[1].family != UNKNOWN]

    @cache
    def agree(ours: int, theirs: int) -> bool:
        return min(ours, theirs) >= 0 and _agree(kernels[ours][1], timings[theirs])

    def backwards(theirs: int) -> dict[int, float]:
        found, ours = {}, len(kernels) - 1
        while min(ours, theirs) >= 0:
            if skip := next(((a, b) for a, b in _SKIPS if agree(ours - a, theirs - b)), None):
                ours, theirs = ours - skip[0], theirs - skip[1]
                found[kernels[ours][0]], theirs = timings[theirs].seconds, theirs - 1
            ours -= 1
        return found

    last = len(timings) - 1
    ends = (end for end in range(last, -1, -1) if agree(len(kernels) - 1, end))
    return max(map(backwards, [last, *(end for end, _ in zip(ends, range(_ENDS), strict=False))]), key=len)


def _dram_bytes(op: Any, launches: Sequence[Launch]) -> int:
    """Each tensor counts whole, once for being read and once for being written. An argument on the card is a weight."""
    kernels = [launch.kernel for launch in launches if launch.kernel]
    read, written = {x for each in kernels for x in each.reads}, {each.writes for each in kernels if each.writes}
    sources = {x: x if isinstance(x.name, str) else buffer_of(op.arguments[x.name]) for x in read if x.place == DRAM}
    activations = {source: x for x, source in sources.items() if source is x or isinstance(source.owner, Operation)}  # type: ignore[union-attr]
    return sum(x.bytes for x in (*activations.values(), *written) if x.place == DRAM)


class _Timeline:
    def __init__(self, module: ModuleOp, options: CardOptions) -> None:
        self.main, self.chip, self.traced = entries(module)[0], options.chip, options.trace
        self.replay = replay(self.main, options)
        self.launches: dict[Operation, list[int]] = defaultdict(list)
        for number, launch in enumerate(self.replay.launches):
            self.launches[launch.op].append(number)
        self.parts = list(map(self._parts, self.replay.launches))
        self.starts = [0.0, *accumulate(sum(each.values()) for each in self.parts)]

    def _parts(self, launch: Launch) -> dict[str, float]:
        """The launch's seconds, keyed by what limits them."""
        if isinstance(launch.op, func.CallOp):
            return {"host": host_seconds(launch.op)}
        assert launch.kernel is not None
        seconds, bound = estimate(launch.kernel, self.chip)
        return {bound: seconds, "dispatch": dispatch_seconds(launch.kernel, traced=self.traced)}

    def of(self, op: Operation) -> list[Launch]:
        return [self.replay.launches[number] for number in self.launches.get(op, ())]

    def by_bound(self, numbers: Sequence[int]) -> dict[str, float]:
        totals: dict[str, float] = defaultdict(float)
        for number in numbers:
            for bound, seconds in self.parts[number].items():
                totals[bound] += seconds
        return dict(sorted(totals.items(), key=lambda each: -each[1]))

    def totals(self) -> dict[str, Any]:
        dram_bytes = sum(_dram_bytes(op, self.of(op)) for op in self.launches)
        return {"estimated_seconds": self.starts[-1], "dram_bytes": dram_bytes, "l1_peak_bytes": self.replay.peak}


def _text(op: Operation, attribute: str) -> str:
    return decode(op.attributes[attribute]) if attribute in op.attributes else ""


def _row(op: Operation, start: float, **known: Any) -> dict[str, Any]:
    held, (shape, dtype) = held_of(op.results[0]), spec_of(op.results[0])
    row: dict[str, Any] = {"op": op.name, "path": name_of(op), "runs_on": "card", "shape": list(shape)}
    row |= {"format": held.format if held else dtype.numpy.name, "place": str(held.place) if held else "host"}
    row |= {"why": "", "why_f32": _text(op, WHY_F32) if held else "", "start_seconds": start}
    return row | {"estimated_seconds": 0.0, "bound": "", "dram_bytes": 0, "l1_bytes": 0, "collective_bytes": 0} | known


def _rows(timeline: _Timeline, measured: dict[int, float] | None) -> Iterator[tuple[Operation, dict[str, Any]]]:
    now = 0.0
    for op in timeline.main.body.block.ops:
        numbers, launches = timeline.launches.get(op, []), timeline.of(op)
        if is_view(op):
            yield op, _row(op, now, why="a view of its operand")
        elif isinstance(op, func.CallOp):
            for each in hoisted_ops(op):
                known = {"estimated_seconds": op_seconds(each), "bound": "host", "l1_bytes": launches[0].held}
                yield op, _row(each, now, runs_on="host", why=decode(each.attributes[REASON]), **known)
                now += op_seconds(each)
        elif numbers:
            kernels, bounds = [each.kernel for each in launches if each.kernel], timeline.by_bound(numbers)
            why = "the option layouts puts it there" if ttnn.PINNED in op.attributes else _text(op, ttnn.WHY_DRAM)
            why, seconds = _UNKNOWN if kernels[0].family == UNKNOWN else why, sum(bounds.values())
            row = _row(op, now, why=why, estimated_seconds=seconds, bound=next(iter(bounds)))
            row |= {"dram_bytes": _dram_bytes(op, launches), "l1_bytes": max(each.l1_bytes for each in launches)}
            row |= {"kernel_seconds": seconds - bounds["dispatch"], "collective_bytes": sum(x.sent for x in kernels)}
            row["is_fitted"] = all(each.family in FIT["rates"] for each in kernels)
            if measured is not None and (found := [measured[number] for number in numbers if number in measured]):
                row["measured_seconds"] = sum(found)
            yield op, row
        now = timeline.starts[numbers[-1] + 1] if numbers else now


def _l1_buffers(timeline: _Timeline, numbers: dict[Operation, int]) -> Iterator[dict[str, Any]]:
    def row(op: Operation, address: int, size: int, kind: str, start: int, end: int) -> dict[str, Any]:
        span = {"start_seconds": timeline.starts[start], "end_seconds": timeline.starts[end]}
        return {"op": numbers[op], "address": address, "bytes": size, "kind": kind} | span

    for x in timeline.replay.allocations:
        kind = "temporary" if x.buffer.name != RESULT else "sharded" if x.buffer.place.is_sharded else "interleaved"
        yield row(x.op, x.address, x.size, kind, x.start, x.end)
    for number, (op, kernel, _) in enumerate(timeline.replay.launches):
        if kernel and kernel.scratch:
            yield row(op, 0, kernel.scratch, "scratch", number, number + 1)


def _other_policies(unplanned: ModuleOp, options: CardOptions, own: str) -> Iterator[tuple[str, dict[str, Any]]]:
    for policy in (each for each in HEURISTICS if each != own):
        other = options.replace(policy=policy)
        with suppress(OptionError):  # in that order, what the user placed does not fit
            yield policy, _Timeline(plan_memory(unplanned, other), other).totals()


def facts_of(
    unplanned: ModuleOp, module: ModuleOp, options: CardOptions, profile: Sequence[Timing] | None
) -> dict[str, Any]:
    timeline, summary = _Timeline(module, options), summary_of(module)
    chip, totals = timeline.chip, timeline.totals()
    measured = None if profile is None else _match_profile(timeline.replay.launches, profile)
    ops = list(_rows(timeline, measured))
    numbers = {op: number for number, (op, _) in enumerate(ops)}
    policy = getattr(options.policy, "__name__", "custom") if callable(options.policy) else options.policy
    policy = "custom" if callable(options.policy) and policy in HEURISTICS else policy
    facts: dict[str, Any] = {"version": VERSION, "target": chip.name, "policy": policy, "traced": timeline.traced}
    facts |= totals | {
        "fits": summary.weight_bytes + summary.activation_bytes <= chip.dram_bytes,
        "device_ops": len(summary.device_ops),
        "host_ops": len(summary.host_ops),
        "round_trips": summary.round_trips,
        "mesh": list(options.mesh_shape),
        "collectives": sum(bool(row["collective_bytes"]) for _, row in ops),
        "collective_bytes": sum(row["collective_bytes"] for _, row in ops),
        "weight_bytes": summary.weight_bytes,
        "dram_peak_bytes": summary.weight_bytes + summary.activation_bytes,
        "dram_capacity_bytes": chip.dram_bytes,
        "l1_capacity_bytes": l1_capacity(chip),
        "l1_limit_bytes": l1_limit(options),
        "seconds_by_bound": timeline.by_bound(range(len(timeline.parts))),
        "notes": [decode(timeline.main.attributes[NOTE])] if NOTE in timeline.main.attributes else [],
        "policies": dict(_other_policies(unplanned, options, policy)) | {policy: totals},
        "spills": [
            {"op": number, "bytes": ttnn.bytes_on_card(op.results[0]), "why": row["why"]}
            | {"copied": isinstance(op, ttnn.ToMemoryConfig)}
            for number, (op, row) in enumerate(ops)
            if ttnn.WHY_DRAM in op.attributes and ttnn.PERSISTENT not in op.attributes
        ],
        "ops": [row for _, row in ops],
        "l1_buffers": [*_l1_buffers(timeline, numbers)],
    }
    if worst := next((row for _, row in ops if row["l1_bytes"] > l1_capacity(chip)), None):
        facts["fits"] = False
        facts["notes"].append(f"{worst['op']} needs {worst['l1_bytes']:,} bytes of L1 by itself; hoist it")
    elif totals["l1_peak_bytes"] > l1_limit(options) and options.l1_cap is not None:
        facts["notes"].append("some ops need more L1 than l1_cap allows, even with every tensor in DRAM")
    if options.mesh_shape != ONE_CHIP and not any("mesh" in op.properties for op in module.walk()):
        why = 'shard="batch" or "tensor" shares it'
        if options.shard not in (None, "none"):
            why = "shard found no batch, linear layer or attention to split along an axis that has several chips"
        facts["notes"].append(f"every chip does all the work; {why}")
    if measured is not None and profile is not None:
        kernels = sum(bool(each.kernel and not each.kernel.is_transfer) for each in timeline.replay.launches)
        rows = [row for _, row in ops if "measured_seconds" in row]
        facts["profile"] = {"kernels": kernels, "matched_kernels": len(measured)}
        facts["profile"] |= {key: sum(row[key] for row in rows) for key in ("measured_seconds", "kernel_seconds")}
        if 2 * len(measured) < kernels:
            facts["notes"].append("most kernels are not in the profile, so it is probably of another program or plan")
    return facts
