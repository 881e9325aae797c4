"""Legal identifiers from a model's own names, which may be any text."""

import re
from collections.abc import Iterable, Iterator
from itertools import count

_KEYWORDS = """accept_on alias always always_comb always_ff always_latch and assert assign assume automatic before begin
bind bins binsof bit break buf bufif0 bufif1 byte case casex casez cell chandle checker class clocking cmos config const
constraint context continue cover covergroup coverpoint cross deassign default defparam design disable dist do edge else
end endcase endchecker endclass endclocking endconfig endfunction endgenerate endgroup endinterface endmodule endpackage
endprimitive endprogram endproperty endsequence endspecify endtable endtask enum event eventually expect export extends
extern final first_match for force foreach forever fork forkjoin function generate genvar global highz0 highz1 if iff
ifnone ignore_bins illegal_bins implements implies import incdir include initial inout input inside instance int integer
interconnect interface intersect join join_any join_none large let liblist library local localparam logic longint
macromodule mailbox matches medium modport module nand negedge nettype new nexttime nmos nor noshowcancelled not notif0
notif1 null or output package packed parameter pmos posedge primitive priority process program property protected pull0
pull1 pulldown pullup pulsestyle_ondetect pulsestyle_onevent pure rand randc randcase randsequence rcmos real realtime
ref reg reject_on release repeat restrict return rnmos rpmos rtran rtranif0 rtranif1 s_always s_eventually s_nexttime
s_until s_until_with scalared semaphore sequence shortint shortreal showcancelled signed small soft solve specify
specparam static string strong strong0 strong1 struct super supply0 supply1 sync_accept_on sync_reject_on table tagged
task this throughout time timeprecision timeunit tran tranif0 tranif1 tri tri0 tri1 triand trior trireg type typedef
union unique unique0 unsigned until until_with untyped use uwire var vectored virtual void wait wait_order wand weak
weak0 weak1 while wildcard wire with within wor xnor xor
clock reset std unused"""
KEYWORDS = frozenset(_KEYWORDS.split())


def word(text: str, otherwise: str) -> str:
    name = re.sub(r"[^a-z0-9]+", "_", text.lower())[-40:].strip("_")
    return name if name[:1].isalpha() else "_".join(filter(None, [otherwise, name]))


def comment(text: str) -> str:
    """It is one line, and starts with no word that a tool takes for an order."""
    text = re.sub(r"[^A-Za-z0-9 _.,:;()\[\]<>=+*/'^-]", "_", text)
    return "// " + re.sub(r"(?i)\b(verilato|synopsy|synthesi|pragm)", r"\1_", text)


class Names:
    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._taken, self._numbers = {*KEYWORDS, *taken}, dict[str, Iterator[int]]()

    def fresh(self, name: str, *, numbered: bool = False) -> str:
        found = name
        while numbered or found in self._taken:
            found, numbered = f"{name}_{next(self._numbers.setdefault(name, count(1)))}", False
        self._taken.add(found)
        return found
