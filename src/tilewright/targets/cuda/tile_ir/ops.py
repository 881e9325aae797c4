"""The ops of Tile IR that kernels are made of. One row gives an op's class, its text and its bytecode.

In both forms ``$1`` is an operand, ``$2*`` all from that one on, and ``{key}`` a setting. In the text, ``T1`` is an
operand's type and ``R`` the first result's. In the bytecode, ``r`` is each result's type, ``$`` each operand, a leading
``#`` puts their count first, and a number stands for itself: the flags and modes that are always the same here.

An op that touches memory takes its token first.
"""

import re
from typing import NamedTuple

from xdsl.ir import Operation

from tilewright.ir.definition import define_loosely


class Row(NamedTuple):
    opcode: int
    text: str
    code: str


def _numbered(words: str) -> dict[str, int]:
    return {word: number for number, word in enumerate(words.split())}


#: Keeps a load or a store from the tensor memory accelerator.
NO_TMA = "optimization_hints = <default = {allow_tma = false}>"
#: The settings that are one of a few words, and the number of each.
WORDS = {
    "sign": _numbered("unsigned signed"),
    "predicate": _numbered("equal not_equal less_than less_than_or_equal greater_than greater_than_or_equal"),
    "ordering": _numbered("unordered ordered"),
    "mode": _numbered("and or xor add addf max min umax umin xchg"),
    "rounding": {"": 1, "rounding<negative_inf>": 2},
    "tma": {"": 4, NO_TMA: 6},  # the flags of a load or a store that takes a token
}
_UNARY, _BINARY, _CAST = "$0 : R", "$0, $1 : R", "$0 : T0 -> R"


def _family(text: str, modes: str, **opcodes: int) -> dict[str, Row]:
    return {name: Row(opcode, text, f"r {modes} $") for name, opcode in opcodes.items()}


ROWS = {
    **_family(_UNARY, "", absf=0, ceil=13, cos=18, floor=39, log=63, negf=79, sin=98, tan=105),
    **_family(_UNARY, "5", exp=23, tanh=106),  # at full precision
    **_family(_UNARY, "0 0", sqrt=100),
    **_family(_BINARY, "", andi=4, ori=82, xori=108, remf=89, fpowf=84, atan2=110),
    **_family(_BINARY, "0", addi=3, muli=78, shli=96, subi=104),  # they wrap
    **_family(_BINARY, "0 0", addf=2, divf=20, mulf=76, subf=103),  # with denormals, to the nearest
    **_family("$0, $1, $2 : R", "0 0", fma=40),
    **_family("$0, $1 propagate_nan : R", "1", maxf=69, minf=71),
    **_family("$0, $1 {sign} : R", "{sign}", maxi=70, mini=72, remi=90, shri=97),
    **_family("$0, $1 {sign} {rounding} : R", "{sign} {rounding}", divi=21),
    **_family("{predicate} $0, $1, {sign} : T0 -> R", "{predicate} {sign}", cmpi=15),
    **_family("{predicate} {ordering} $0, $1 : T0 -> R", "{predicate} {ordering}", cmpf=14),
    **_family("$0, $1, $2 : T0, R", "", select=95),
    **_family(_CAST, "", bitcast=9, broadcast=11, reshape=91),
    **_family(_CAST, "0", ftof=42, trunci=107),
    **_family("$0 {sign} : T0 -> R", "{sign}", exti=37),
    **_family("$0 {sign} : T0 -> R", "{sign} 0", itof=59),
    **_family("$0 {sign} : T0 -> R", "0 {sign} 6", ftoi=43),
    **_family(": R", "", iota=58, make_token=68, get_tile_block_id=48),
    **_family("token = $0 -> R", "1", gdc_wait_tko=120, gdc_launch_dependents_tko=119),
    **_family(_UNARY, "", make_partition_view=66),
    **_family("$0, $1 : T0, T1 -> R", "", offset=81),
    **_family("$0, $1, $2 : T0, T1, R", "0", mmaf=73),
    "constant": Row(16, "<{value}> : R", "r {value} $"),
    "assume": Row(6, "div_by<{divisor}>, $0 : R", "r 8 {divisor} 0 $"),
    "permute": Row(83, "$0 [{order}] : T0 -> R", "r {order} $"),
    "join_tokens": Row(60, "$0* : R", "#r #$"),
    "load_ptr_tko": Row(61, "weak $1, $2, $3 token=$0 : T1, T2, T3 -> R, token", "r 28 0 $1 $2 $3 $0"),
    "store_ptr_tko": Row(101, "weak $1, $2, $3 token=$0 : T1, T2, T3 -> R", "r 12 0 $1 $2 $3 $0"),
    "atomic_rmw_tko": Row(
        8, "relaxed device $1, {mode}, $2, $3 token=$0 : T1, T2, T3 -> R, token", "r 3 1 1 {mode} $1 $2 $3 $0"
    ),
    "load_view_tko": Row(62, "weak $1[$2*] token = $0 {tma} : T1, T2 -> R, token", "#r {tma} bounds $1 #$2* $0"),
    "store_view_tko": Row(102, "weak $1, $2[$3*] token = $0 {tma} : T1, T2, T3 -> R", "#r {tma} bounds $1 $2 #$3* $0"),
    "reduce": Row(88, "$0 dim={dim} identities=[{identity}] : T0 -> R", "#r {dim} 1 {identity} #$"),
    # These have texts of their own. A view's operands are its base, and the sizes and strides that its type lacks.
    "make_tensor_view": Row(67, "", "#r $0 sizes"),
    "for": Row(41, "", "#r 0 #$"),
    "continue": Row(17, "", "#r #$"),
    "yield": Row(109, "", "#r #$"),
    "return": Row(92, "", "#r #$"),
}
OPS = {name: define_loosely(f"cuda_tile.{name}", *re.findall(r"\{(\w+)\}", row.text)) for name, row in ROWS.items()}
#: A kernel. Its hints are for one architecture.
Entry = define_loosely("cuda_tile.entry", "symbol", "arch", "occupancy", "num_worker_warps_per_cta")
HINTS = ("num_worker_warps_per_cta", "occupancy")


def name_of(op: Operation) -> str:
    return op.name.removeprefix("cuda_tile.")
