"""Compares what the checker predicts of a program's L1 with what real ttnn does on its mock device."""

import random
from collections import defaultdict
from typing import NamedTuple

import tilewright as tw
from tilewright.ir.functions import entries
from tilewright.targets.tenstorrent.buffers import alignment, round_up
from tilewright.targets.tenstorrent.demands import site_of
from tilewright.targets.tenstorrent.demands.table import UNKNOWN
from tilewright.targets.tenstorrent.memory.checker import replay
from tilewright.targets.tenstorrent.mock.judge import Rejection

#: The bytes that the firmware keeps at the bottom of L1.
RESERVED = {"wormhole_b0": 105_824, "blackhole": 111_744}
#: Scratch may be overestimated by this much, or by a tenth.
SLACK = 4096


class Finding(NamedTuple):
    """`rejected`, `misplaced` and `short` could make a plan fail. `loose` and `unknown` only waste L1."""

    kind: str
    op: str
    details: str


class Comparison(NamedTuple):
    findings: list
    predicted_peak: int = 0
    measured: object = None

    @property
    def faults(self):
        return [each for each in self.findings if each.kind not in ("loose", "unknown")]


def scattered(seed):
    """A policy that puts each tensor in any of its places."""

    def policy(graph):
        chance = random.Random(seed)
        places = {number: chance.choice([*op.places, *list(op.places)[1:]]) for number, op in enumerate(graph.ops)}
        spills = {n: chance.choice(op.users) for n, op in enumerate(graph.ops) if op.users and chance.random() < 0.1}
        return tw.Plan(range(len(graph.ops)), places, spills)

    return policy


def _described(op, chip):
    site = site_of(op, chip)
    tensors = [f"{list(each.shape)} {each.held.format} {each.held.layout} {each.place}" for each in site.buffers]
    return f"{'; '.join(tensors)} { ({key: value for key, value in site.settings if value is not None}) }"


def _kind(launches, allocations, call, shifted):
    if any(launch.kernel.family == UNKNOWN for launch in launches):
        return "unknown"
    if [size for _, size in allocations] != [size for _, size in call.allocations]:
        return "misplaced"
    if allocations != call.allocations and not shifted:
        return "misplaced"
    if len(launches) == len(call.kernels):
        pairs = [
            (launch.held, launch.kernel.scratch, real[2]) for launch, real in zip(launches, call.kernels, strict=True)
        ]
        if any(real > scratch for _, scratch, real in pairs):
            return "short"
        most, real = (max(each[0] + each[side] for each in pairs) for side in (1, 2))
        return "loose" if most > max(real + SLACK, 1.1 * real) else None
    # Kernels that come between the same two allocations share one bound.
    ours, theirs = defaultdict(int), defaultdict(int)
    for launch in launches:
        ours[launch.held] = max(ours[launch.held], launch.kernel.scratch)
    for _, held, scratch in call.kernels:
        near = min(ours, key=lambda each: (each < held, abs(each - held)))  # ours are rounded up
        theirs[near] = max(theirs[near], scratch)
    if any(scratch > ours[held] for held, scratch in theirs.items()):
        return "short"
    most, real = (max((held + scratch for held, scratch in each.items()), default=0) for each in (ours, theirs))
    return "loose" if call.kernels and most > max(real + SLACK, 1.1 * real) else None


def compare(lowered, judge):
    measured, chip = judge.measure(lowered.module, lowered.source), lowered.chip
    if isinstance(measured, Rejection):
        return Comparison([Finding("rejected", measured.op, str(measured))])
    predicted = replay(entries(lowered.module)[0], lowered.options)
    launches, allocations, findings = defaultdict(list), defaultdict(list), []
    for launch in predicted.launches:
        launches[launch.op] += [launch] * bool(launch.kernel)
    for each in predicted.allocations:
        allocations[each.op].append((RESERVED[chip.architecture] + each.address, each.size))
    for op in filter(launches.get, launches):
        call = measured.calls[op]
        call.allocations = [(address, round_up(size, alignment(chip))) for address, size in call.allocations]
        shifted = any(each.kind == "misplaced" for each in findings)  # then all that follows has moved too
        if kind := _kind(launches[op], allocations[op], call, shifted):
            ours = [(each.kernel.family, each.held, each.kernel.scratch) for each in launches[op]]
            details = (
                f"{_described(op, chip)}\n  ours {ours} {allocations[op]}\n  real {call.kernels} {call.allocations}"
            )
            findings.append(Finding(kind, op.name, details))
    return Comparison(findings, predicted.peak, measured)
