"""Each compute thread's view of the configuration, and the check that a call finds it as it needs it."""

from collections.abc import Hashable
from typing import Any

from tilewright.errors import KernelError
from tilewright.ir import metalium_calls as calls
from tilewright.ir.ttkernel import name_of
from tilewright.kernels.configuration import PARTS, STARTUP, UNKNOWN, Need, SetupCall, effects, needs
from tilewright.kernels.sim.actors import handles
from tilewright.kernels.sim.hazards import Hazard
from tilewright.kernels.sim.machine import Processor

_REGISTERS = {"srca": "SrcA", "srcb": "SrcB", "pack": "the packer"}


@handles(*(op.word() for op in calls.CONFIGURING))
def _configure(t: Processor, *_: Any) -> None:
    if t.op not in (known := t.core.machine.effects):
        known[t.op] = effects(SetupCall(t.op.word(), tuple(t.op.arguments)))
    if "srca" not in t.configuration and not isinstance(t.op, STARTUP) and known[t.op].keys() & {"mode", *_REGISTERS}:
        raise t.fault(Hazard.MISSING_INIT, f"calls {t.op.word()} first", hint=f"call {STARTUP.word()} before it")
    t.configuration |= known[t.op]
    t.configured_at |= dict.fromkeys(known[t.op], t.op)


def _unmet(t: Processor, need: Need, found: Hashable) -> KernelError:
    notes = [(t.configured_at[need.part], "it was last set here")] if need.part in t.configured_at else []
    if need.call is None:
        return t.fault(Hazard.MISSING_INIT, f"calls {t.op.word()} after {found}", *notes, hint="call its uninit first")
    spelled = (name_of(x.owner) if hasattr(x, "owner") else repr(x) for x in need.call.arguments)
    hint = f"call {need.call.name}({', '.join(spelled)}) first"
    if need.part not in _REGISTERS or found == UNKNOWN:
        hint = f"call {STARTUP.word()} first" if need.part in _REGISTERS else hint
        return t.fault(Hazard.MISSING_INIT, f"calls {t.op.word()}, which the core is not set up for", *notes, hint=hint)
    what = f"passes {need.value} through {_REGISTERS[need.part]}, which is set to {found}"
    what += ", so the e4m3 bit is wrong" * ({need.value, found} == {"lf8", "e4m3"})
    return t.fault(Hazard.STALE_FORMAT, what, *notes, hint=hint)


def check(t: Processor, role: str) -> None:
    """Raises unless the thread's parts of the configuration are as its call needs them."""
    if (t.op, role) not in (known := t.core.machine.needs):
        known[t.op, role] = [each for each in needs(t.op) if PARTS[each.part] == role]
    for need in known[t.op, role]:
        if (found := t.configuration.get(need.part, UNKNOWN)) != need.value:
            raise _unmet(t, need, found)
