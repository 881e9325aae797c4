"""Circular buffers."""

from xdsl.ir import Operation

from tilewright.ir import ttkernel
from tilewright.ir.ttkernel import COMPUTE, PACK, UNPACK, name_of, thread_of
from tilewright.kernels.sim.actors import Actor, Event, Stamp, Waiting, handles
from tilewright.kernels.sim.hazards import Hazard, count
from tilewright.kernels.sim.memory import Memory

_CYCLES = 10


class End:
    """The back of a buffer, where the producer reserves and pushes; or its front, where the consumer waits and pops."""

    def __init__(self, cb: ttkernel.Op, call: str, trisc: str, verb: str, if_shared: Hazard) -> None:
        self._cb, self._verb, self._if_shared = cb, verb, if_shared
        self._pages, self._page_bytes = int(cb["pages"]), int(cb["page_bytes"])
        users = (use.operation for use in cb.results[0].uses if use.operation.name == f"ttkernel.{call}")
        #: The roles of the threads that move it on.
        self.roles = {trisc if kind == COMPUTE else kind for kind in (thread_of(each)["kind"] for each in users)}
        #: The pages that have been pushed or popped so far, and those that are reserved or waited for now.
        self.passed = self.held = 0
        self._first_call: Event | None = None

    @property
    def offset(self) -> int:
        return self.passed % self._pages * self._page_bytes

    def holds(self, start: int, size: int) -> bool:
        return 0 <= start - self.offset <= self.held * self._page_bytes - size

    def claim(self, t: Actor) -> None:
        """Only one thread may use it."""
        first = self._first_call = self._first_call or t.now()
        if first.by is not t:
            what = f"{self._verb} {name_of(self._cb)}, and so does {first.by}"
            hint = "each thread keeps its own pointer, so give each a buffer of its own"
            raise t.fault(self._if_shared, what, (first.op, "here"), hint=hint)


class RingBuffer(Memory):
    def __init__(self, op: ttkernel.Op, place: tuple[int, int], address: int, poison: int) -> None:
        self.op, self.place, self.address, self.format = op, place, address, op["format"]
        self.pages, self.page_bytes = int(op["pages"]), int(op["page_bytes"])
        super().__init__(name_of(op), self.pages * self.page_bytes, poison)
        self.back = End(op, "cb_push_back", PACK, "fills", Hazard.TWO_PRODUCERS)
        self.front = End(op, "cb_pop_front", UNPACK, "empties", Hazard.TWO_CONSUMERS)
        #: The pages that were packed since the last push.
        self.packed = 0
        self.last_push: Operation = op
        #: By page: when it was last pushed or popped.
        self.stamps: dict[int, Stamp] = {}

    def check(self, t: Actor, start: int, size: int, writes: bool) -> None:
        """Raises unless the bytes are in pages reserved or waited for. A buffer that nothing pushes is plain memory."""
        hazard, verb = (Hazard.OVERRUN, "writes") if writes else (Hazard.UNDERRUN, "reads")
        if start < 0 or start + size > self.data.size:
            what = f"{verb} bytes {start:,} to {start + size:,} of {self.name}, which has {self.data.size:,}"
            raise t.fault(Hazard.OVERRUN, what, (self.op, f"{self.name} is made here"))
        if not self.back.roles:
            return
        is_here = t.place == self.place
        produces, consumes = (is_here and t.role in side for side in (self.back.roles, self.front.roles))
        if (produces or not consumes) and self.back.holds(start, size):
            return
        if (consumes or not produces) and self.front.holds(start, size):
            return
        if writes or (produces and not consumes):
            what = f"outside the {count(self.back.held, 'page')} reserved"
            what += "" if is_here else " on the core that it goes to"
            hint = "call cb_reserve_back first" if is_here else "wait for that core to signal that it has reserved them"
        else:
            what, hint = f"outside the {count(self.front.held, 'page')} waited for", "call cb_wait_front first"
        raise t.fault(hazard, f"{verb} {self.name} {what}", hint=hint)

    def check_at_exit(self) -> None:
        if left := self.back.passed - self.front.passed:
            message = f"the kernel ends with {count(left, 'page')} in {self.name}"
            raise Hazard.PAGES_LEFT.at(self.last_push, message, hint="pop each page that is pushed")


def _check_count(t: Actor, cb: RingBuffer, pages: int, start: int, hazard: Hazard) -> None:
    if pages < 0:
        raise t.fault(hazard, f"asks for {pages} pages of {cb.name}")
    if start + pages * cb.page_bytes > cb.data.size:
        hint = "pointers wrap only at the very end, so make its size a multiple of the pages taken at once"
        raise t.fault(hazard, f"takes {count(pages, 'page')} that run past the end of {cb.name}", hint=hint)


def _until_free(t: Actor, cb: RingBuffer, pages: int) -> Waiting | None:
    cb.back.claim(t)
    if (free := cb.pages - cb.back.passed + cb.front.passed) >= pages:
        return None
    what = f"{count(pages, 'free page')} in {cb.name}, which has {free} free of {cb.pages}"
    return Waiting(what + "; no thread pops it" * (not cb.front.roles), cb.front.roles)


def _until_filled(t: Actor, cb: RingBuffer, pages: int) -> Waiting | None:
    cb.front.claim(t)
    if (filled := cb.back.passed - cb.front.passed) >= pages:
        return None
    what = f"{count(pages, 'page')} in {cb.name}, which holds {filled} of {cb.pages}"
    return Waiting(what + "; no thread pushes to it" * (not cb.back.roles), cb.back.roles)


def _hold(t: Actor, cb: RingBuffer, end: End, pages: int) -> None:
    """The thread is now ordered after whichever handed on the last of those pages."""
    if pages > end.held:
        t.acquire(cb.stamps.get((end.passed + pages - 1) % cb.pages))
        end.held = pages
    t.cycle += _CYCLES


def _hand_on(t: Actor, cb: RingBuffer, end: End, pages: int) -> None:
    t.cycle += _CYCLES
    cb.stamps |= dict.fromkeys(range(first := end.passed % cb.pages, first + pages), t.release())
    end.passed, end.held = end.passed + pages, end.held - pages


handles("cb_reserve_back", wait=_until_free)(lambda t, cb, pages: _hold(t, cb, cb.back, pages))
handles("cb_wait_front", wait=_until_filled)(lambda t, cb, pages: _hold(t, cb, cb.front, pages))


@handles()
def cb_push_back(t: Actor, cb: RingBuffer, pages: int) -> None:
    cb.back.claim(t)
    if pages > cb.back.held:
        what = f"pushes {count(pages, 'page')} to {cb.name}, having reserved {cb.back.held}"
        raise t.fault(Hazard.OVERRUN, what, hint="call cb_reserve_back first")
    _check_count(t, cb, pages, start := cb.back.offset, Hazard.OVERRUN)
    cb.touch(t, start, start + pages * cb.page_bytes, False, verb="hands on a page of")
    _hand_on(t, cb, cb.back, pages)
    cb.packed, cb.last_push = 0, t.op


@handles()
def cb_pop_front(t: Actor, cb: RingBuffer, pages: int) -> None:
    cb.front.claim(t)
    if pages > cb.front.held:
        what = f"pops {count(pages, 'page')} from {cb.name}, having waited for {cb.front.held}"
        raise t.fault(Hazard.UNDERRUN, what, hint="call cb_wait_front first")
    _check_count(t, cb, pages, start := cb.front.offset, Hazard.UNDERRUN)
    cb.forget(t, start, pages * cb.page_bytes)
    _hand_on(t, cb, cb.front, pages)


@handles()
def get_write_ptr(t: Actor, cb: RingBuffer) -> int:
    """A thread that does not push keeps the pointer that it began with."""
    return cb.address + cb.back.offset * (t.role in cb.back.roles)


@handles()
def get_read_ptr(t: Actor, cb: RingBuffer) -> int:
    return cb.address + cb.front.offset * (t.role in cb.front.roles)
