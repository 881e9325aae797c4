"""Places a kernel's buffers in shared memory. Two have the same place only if a barrier surely separates their uses."""

from collections.abc import Callable, Mapping
from typing import Any

from xdsl.ir import Block, Operation, SSAValue

from tilewright.loops.threads.layouts import VECTOR_BYTES
from tilewright.loops.threads.machine import DoesNotFitError


def place_shared(
    body: Block, sizes: Mapping[Any, int], is_barrier: Callable[[Operation], bool], room: int
) -> tuple[dict[SSAValue, int], int]:
    """Each buffer's start, and the bytes of them all. One that a loop uses is in use for all of that loop."""
    times = {inner: time for time, op in enumerate(body.ops) for inner in op.walk()}
    barriers = [time for time, op in enumerate(body.ops) if is_barrier(op)] + [len(times)]
    placed: list[tuple[int, int, int, int]] = []
    starts = dict.fromkeys(sizes, 0)
    for buffer, size in sorted(sizes.items(), key=lambda pair: -pair[1]):
        if uses := [times[use.operation] for use in buffer.uses]:
            first, last = min(uses), next(time for time in barriers if time > max(uses))
            for start, end, begun, ended in sorted(placed):
                if begun < last and first < ended and start < starts[buffer] + size:
                    starts[buffer] = max(starts[buffer], end)
            placed.append((starts[buffer], starts[buffer] + -(-size // VECTOR_BYTES) * VECTOR_BYTES, first, last))
    if (total := max((end for _, end, _, _ in placed), default=0)) > room:
        raise DoesNotFitError(f"it needs {total:,} bytes of shared memory, and a block may have {room:,}")
    return starts, total
