"""The calls on semaphores in L1, and on the mailboxes and Tensix semaphores between a core's threads."""

from collections.abc import Callable
from functools import partial

from tilewright.ir import ttkernel
from tilewright.kernels.sim.actors import Event, Stamp, Stream, Waiting, handles
from tilewright.kernels.sim.hazards import Hazard, count
from tilewright.kernels.sim.machine import Core, Processor
from tilewright.kernels.sim.noc import CYCLES_TO_A_CORE, OnCores, targets, until_signals_land
from tilewright.kernels.sim.semaphores import L1Semaphore, TensixSemaphore

_MAILBOX_DEPTH = 4


def _at(t: Processor, core: Core, address: int) -> L1Semaphore:
    if address not in core.semaphores:
        raise t.fault(Hazard.SEMAPHORE_MISUSE, f"uses {address:#x}, which is not the address of a semaphore")
    return core.semaphores[address]


def _until(is_met: Callable[[int, int], bool], words: str, t: Processor, address: int, value: int) -> Waiting | None:
    found = _at(t, t.core, address)
    return None if is_met(found.value, value) else Waiting(f"{found.name} to {words} {value}; it is {found.value}")


@handles("noc_semaphore_wait", wait=partial(_until, int.__eq__, "be"))
@handles("noc_semaphore_wait_min", wait=partial(_until, int.__ge__, "reach"))
def _wait(t: Processor, address: int, value: int) -> None:
    t.acquire(t.core.semaphores[address].since(value))


@handles()
def noc_semaphore_set(t: Processor, address: int, value: int) -> None:
    _at(t, t.core, address).set(t.now(), t.release(), value)


def _send(t: Processor) -> tuple[Event, Stamp]:
    event = t.start(Stream.SIGNALS, lands := t.cycle + CYCLES_TO_A_CORE)
    stamp = t.release()._replace(cycle=lands)
    stamp.clock[event.slot] = event.number
    return event, stamp


@handles()
def noc_semaphore_inc(t: Processor, destination: OnCores, amount: int) -> None:
    (core,) = targets(t, destination)
    event, stamp = _send(t)
    t.core.send(t, core, partial(_at(t, core, destination.address).add, event, stamp, amount))
    t.core.unanswered[t.role] = t.op


@handles()
def noc_semaphore_set_multicast(t: Processor, address: int, destination: OnCores, cores: int) -> None:
    """It follows the thread's multicasts of data along their path. On Blackhole it may overtake those not yet sent."""
    source, (event, stamp) = _at(t, t.core, address), _send(t)
    if departure := t.core.multicasts.get(t.role):
        data, lands = t.started[Stream.MULTICASTS]
        if t.core.machine.chip.architecture != "blackhole" or t.clock[departure.slot] >= departure.number:
            stamp.clock[data.slot], stamp = data.number, stamp._replace(cycle=max(stamp.cycle, lands))
    copy = t.start(Stream.DEPARTURES, t.cycle)
    source.copies[copy.slot] = copy
    t.start(Stream.WRITES, stamp.cycle)
    for core in targets(t, destination, cores):
        t.core.send(t, core, partial(_at(t, core, destination.address).set, event, stamp, source.value))


@handles(wait=until_signals_land)
def noc_async_atomic_barrier(t: Processor) -> None:
    t.finish(Stream.SIGNALS)
    t.core.unanswered.pop(t.role, None)


def _until_room(t: Processor, thread: str, value: int) -> Waiting | None:
    is_full = len(t.core.mailboxes[t.role, thread]) == _MAILBOX_DEPTH
    return Waiting(f"room in its mailbox to the {thread} thread", [thread]) if is_full else None


def _until_mail(t: Processor, thread: str) -> Waiting | None:
    return None if t.core.mailboxes[thread, t.role] else Waiting(f"mail from the {thread} thread", [thread])


@handles(wait=_until_room)
def mailbox_write(t: Processor, thread: str, value: int) -> None:
    t.core.mailboxes[t.role, thread].append((value, t.release(), t.op))


@handles(wait=_until_mail)
def mailbox_read(t: Processor, thread: str) -> int:
    value, stamp, _ = t.core.mailboxes[thread, t.role].popleft()
    t.acquire(stamp)
    return value


def check_mail_at_exit(core: Core) -> None:
    for (sender, receiver), mail in core.mailboxes.items():
        if mail:
            message = f"the {receiver} thread leaves {count(len(mail), 'value')} from the {sender} thread unread"
            raise Hazard.PAGES_LEFT.at(mail[0][2], message, hint="the next kernel would receive them")


def _tensix(t: Processor, name: str) -> TensixSemaphore:
    if name not in t.core.tensix_semaphores:
        hint = "call t6_semaphore_init first, on a thread that the others wait for"
        raise t.fault(Hazard.SEMAPHORE_MISUSE, f"uses {name}, which holds what the last kernel left", hint=hint)
    return t.core.tensix_semaphores[name]


@handles()
def t6_semaphore_init(t: Processor, name: str, value: int, most: int) -> None:
    t.core.tensix_semaphores[name] = TensixSemaphore(most, [None] * value)


@handles()
def t6_semaphore_post(t: Processor, name: str) -> None:
    if len((found := _tensix(t, name)).posts) >= found.most:
        raise t.fault(Hazard.SEMAPHORE_MISUSE, f"posts {name} at its limit", hint="call t6_semaphore_wait_on_max first")
    found.posts.append(t.release())


@handles()
def t6_semaphore_get(t: Processor, name: str) -> None:
    if not (found := _tensix(t, name)).posts:
        hint = "call t6_semaphore_wait_on_zero first"
        raise t.fault(Hazard.SEMAPHORE_MISUSE, f"takes from {name} at zero", hint=hint)
    found.posts.pop(0)
    found.taken = t.release()


def _until_not(at_most: bool, t: Processor, name: str) -> Waiting | None:
    found = _tensix(t, name)
    is_stuck = len(found.posts) >= found.most if at_most else not found.posts
    others = [each for each in ttkernel.TRISCS if each != t.role]
    return Waiting(f"{name} to leave {len(found.posts)}", others) if is_stuck else None


@handles(wait=partial(_until_not, False))
def t6_semaphore_wait_on_zero(t: Processor, name: str) -> None:
    t.acquire(_tensix(t, name).posts[0])


@handles(wait=partial(_until_not, True))
def t6_semaphore_wait_on_max(t: Processor, name: str) -> None:
    t.acquire(_tensix(t, name).taken)
