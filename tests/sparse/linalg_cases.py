"""Linalg programs with sparse tensors, each with what NumPy makes of the same values held densely."""

import re
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy.sparse

_LEVELS = {
    "SV": "(i) -> (i : compressed)",
    "CSR": "(i, j) -> (i : dense, j : compressed)",
    "CSR32": "(i, j) -> (i : dense, j : compressed), posWidth = 32, crdWidth = 32",
    "NARROW": "(i, j) -> (i : dense, j : compressed), posWidth = 16, crdWidth = 8",
    "CSC": "(i, j) -> (j : dense, i : compressed)",
    "DCSR": "(i, j) -> (i : compressed, j : compressed)",
    "ROWS": "(i, j) -> (i : compressed, j : dense)",
    "COO": "(i, j) -> (i : compressed(nonunique), j : singleton(soa))",
    "BSR": "(i, j) -> (i floordiv 2 : dense, j floordiv 2 : compressed, i mod 2 : dense, j mod 2 : dense)",
    "CSF": "(i, j, k) -> (i : compressed, j : compressed, k : compressed)",
}
ALIASES = "".join(f"#{name} = #sparse_tensor.encoding<{{ map = {levels} }}>\n" for name, levels in _LEVELS.items())
SIZES = {"i": 6, "j": 8, "k": 10, "l": 3}


class Type(NamedTuple):
    """Written as ``ij:CSR``: the loops that index it, and its encoding if it has one."""

    loops: str
    encoding: str = ""
    element: str = "f32"

    @property
    def shape(self):
        return tuple(SIZES[loop] for loop in self.loops)

    @property
    def dense(self):
        return self._replace(encoding="")

    def __str__(self):
        return f"tensor<{'x'.join([*map(str, self.shape), self.element])}{f', #{self.encoding}' * bool(self.encoding)}>"


def types(text):
    return [Type(*each.split(":")) for each in text.split(" ")]


class Case(NamedTuple):
    takes: list[Type]
    gives: Type
    #: Makes ``%r`` of ``%x0``, ``%x1`` and so on.
    ops: str
    expected: Callable

    def function(self, name="main"):
        arguments = ", ".join(f"%x{n}: {type}" for n, type in enumerate(self.takes))
        return f"func.func @{name}({arguments}) -> {self.gives} {{\n{self.ops}\nreturn %r : {self.gives}\n}}\n"

    @property
    def text(self):
        return ALIASES + self.function()

    def inputs(self, seed=0, density=0.3):
        """Dense arrays of small integers, so that any order of sums is exact. A sparse one has an empty row."""
        random, arrays = np.random.default_rng(seed), []
        for type in self.takes:
            values = random.choice([-3, -2, -1, 1, 2, 3, 4], type.shape)
            if type.encoding:
                values = values * (random.random(type.shape) < density)
                values[1] = 0
            arrays.append(np.asarray(values, {"f32": "f4", "f64": "f8", "i32": "i4"}[type.element]))
        return arrays

    def arguments(self, arrays):
        return [scipy.sparse.coo_array(x) if type.encoding else x for x, type in zip(arrays, self.takes, strict=True)]


def _operands(takes, gives, start):
    """What makes the out, and the op's ins and outs. ``start`` fills a dense out, or is None if the caller gives it."""
    ins = takes[:-1] if start is None else takes
    made = f"%e = tensor.empty() : {gives}\n"
    if start is not None and not gives.encoding:
        made += f"%s = arith.constant {start} : {gives.element}\n"
        made += f"%f = linalg.fill ins(%s : {gives.element}) outs(%e : {gives}) -> {gives}\n"
    out = f"%x{len(ins)}" if start is None else "%e" if gives.encoding else "%f"
    names = ", ".join(f"%x{n}" for n in range(len(ins)))
    return made, f"ins({names} : {', '.join(map(str, ins))}) outs({out} : {gives})"


def _signature(text, start):
    takes, gives = text.split(" -> ")
    return types(takes) + types(gives) * (start is None), types(gives)[0]


def named(op, signature, expected, start="0.0", after=None):
    takes, gives = _signature(signature, start)
    made, operands = _operands(takes, gives, start)
    return Case(takes, gives, f"{made}%r = linalg.{op} {operands} {after or f'-> {gives}'}", expected)


def generic(signature, body, expected, start="0.0", before=""):
    """The body has ``%a``, ``%b``, ``%c`` and ``%o``, and its last value is ``%y``."""
    takes, gives = _signature(signature, start)
    made, operands = _operands(takes, gives, start)
    ins = takes[:-1] if start is None else takes
    loops = sorted({loop for type in takes for loop in type.loops})
    maps = ", ".join(f"affine_map<({', '.join(loops)}) -> ({', '.join(type.loops)})>" for type in (*ins, gives))
    kinds = ", ".join('"parallel"' if loop in gives.loops else '"reduction"' for loop in loops)
    arguments = ", ".join(
        [*(f"%{a}: {type.element}" for a, type in zip("abc", ins, strict=False)), f"%o: {gives.element}"]
    )
    op = f"%r = linalg.generic {{indexing_maps = [{maps}], iterator_types = [{kinds}]}} {operands}"
    body = re.sub(r";\s*", "\n", body)
    ops = f"{before}\n{made}{op} {{\n^bb0({arguments}):\n{body}\nlinalg.yield %y : {gives.element}\n}} -> {gives}"
    return Case(takes, gives, ops, expected)


def plain(signature, ops, expected):
    """``{0}``, ``{1}`` and so on are the types of the arguments, and then that of the result."""
    takes, gives = _signature(signature, 0)
    return Case(takes, gives, ops.format(*takes, gives), expected)


def region(arguments, op):
    head = f"^bb0({', '.join(f'%{name}: f32' for name in arguments)}):" if arguments else ""
    return f"{{ {head} %v = {op}; sparse_tensor.yield %v : f32 }}"


def unary(present, absent="{}"):
    return f"%y = sparse_tensor.unary %a : f32 to f32 present={present} absent={absent}"


def binary(overlap, left="{}", right="{}", name="y"):
    return f"%{name} = sparse_tensor.binary %a, %b : f32, f32 to f32 overlap={overlap} left={left} right={right}"


def custom(term, combiner):
    return f"%y = sparse_tensor.reduce %o, %{term}, %id : f32 {region('pq', f'arith.{combiner} %p, %q : f32')}"


def _min_plus(a, b):
    return np.where((a != 0)[:, :, None] & (b != 0), a[:, :, None] + b, np.inf).min(1)


ADD, MULTIPLY = (f"%y = arith.{op} %a, %b : f32" for op in ("addf", "mulf"))
SUM = "%y = arith.addf %o, %a : f32"
THREE = "%m = arith.mulf %b, %c : f32; %n = arith.mulf %a, %m : f32; %y = arith.addf %o, %n : f32"
PLUS = region("pq", "arith.addf %p, %q : f32")
CONVERT = "%r = sparse_tensor.convert %x0 : {0} to {1}"
INFINITY = "%id = arith.constant 0x7F800000 : f32"
UPPER = """%i = linalg.index 0 : index; %j = linalg.index 1 : index
%y = sparse_tensor.select %a : f32 {
^bb0(%z: f32): %w = arith.cmpi ugt, %j, %i : index; sparse_tensor.yield %w : i1 }"""
CASES = {
    **{
        f"spmv_{name.lower()}": named("matvec", f"ij:{name} j -> i", np.matmul)
        for name in ("CSR", "CSR32", "NARROW", "CSC", "DCSR", "ROWS", "COO", "BSR")
    },
    "spmv_onto": named("matvec", "ij:CSR j -> i", lambda a, x, y: a @ x + y, start=None),
    "spmv_integers": named("matvec", "ij:CSR:i32 j::i32 -> i::i32", np.matmul, start="0"),
    "spmv_to_sparse": named("matvec", "ij:DCSR j:SV -> i:SV", np.matmul),
    "dot": named("dot", "j:SV j:SV -> ", np.dot),
    "spmm": named("matmul", "ij:CSR jk -> ik", np.matmul),
    "spmm_bsr": named("matmul", "ij:BSR jk -> ik", np.matmul),
    "dense_by_sparse": named("matmul", "ij jk:CSC -> ik", np.matmul),
    "spgemm": named("matmul", "ij:CSR jk:CSR -> ik:CSR", np.matmul),
    "spgemm_dcsr": named("matmul", "ij:DCSR:f64 jk:DCSR:f64 -> ik:DCSR:f64", np.matmul),
    "spgemm_to_dense": named("matmul", "ij:CSR jk:CSR -> ik", np.matmul),
    "batch_matmul": named("batch_matmul", "lij:CSF ljk -> lik", np.matmul),
    "transpose": named("transpose", "ij:CSR -> ji:CSR", np.transpose, after="permutation = [1, 0]"),
    "row_sums": named("reduce { arith.addf }", "ij:CSR -> i", lambda a: a.sum(1), after="dimensions = [1]"),
    "named_add": named("add", "ij:CSR ij:CSR -> ij:CSR", np.add),
    "add": generic("ij:CSR ij:DCSR -> ij:CSR", ADD, np.add),
    "add_dense": generic("ij:CSR ij -> ij", ADD, np.add),
    "multiply": generic("ij:CSR ij:CSR -> ij:DCSR", MULTIPLY, np.multiply),
    "scale_columns": generic("ij:COO j -> ij:COO", MULTIPLY, np.multiply),
    "in_place": generic("j -> ij:CSR", "%y = arith.mulf %o, %a : f32", np.multiply, start=None),
    "sddmm": generic("ij:CSR ik kj -> ij:CSR", THREE, lambda s, a, b: s * (a @ b)),
    "sddmm_to_dense": generic("ij:CSR ik kj -> ij", THREE, lambda s, a, b: s * (a @ b)),
    "mttkrp": generic("ijk:CSF jl kl -> il", THREE, lambda *x: np.einsum("ijk,jl,kl->il", *x)),
    "total": generic("ijk:CSF -> ", SUM, np.sum),
    "flatten": generic("ijk:CSF -> ij:DCSR", SUM, lambda a: a.sum(2)),
    "subtract_sums": generic("ij:CSR -> i", "%y = arith.subf %o, %a : f32", lambda a: -a.sum(1)),
    "maximum": generic("ij:CSR -> ", "%y = arith.maximumf %o, %a : f32", lambda a, o: max(a.max(), o), start=None),
    "on_tensors": plain("ij:CSR -> ij:CSR", "%r = arith.negf %x0 : {0}", np.negative),
    "to_dense": plain("ij:BSR -> ij", CONVERT, np.copy),
    "to_blocks": plain("ij:CSR -> ij:BSR", CONVERT, np.copy),
    "to_sparse": plain("ij -> ij:CSC", CONVERT, np.copy),
    "to_doubles": plain("ij:CSR -> ij:CSR:f64", CONVERT, np.float64),
    "unary": generic(
        "ij:CSR -> ij:CSR",
        unary(region("p", "math.exp2 %p : f32")),
        lambda a: np.where(a, 2**a, 0),
    ),
    "unary_absent": generic(
        "j:SV -> j:SV",
        unary("{}", "{ sparse_tensor.yield %one : f32 }"),
        lambda a: np.where(a, 0, 1),
        before="%one = arith.constant 1.0 : f32",
    ),
    "intersection": generic("ij:CSR ij:CSR -> ij:CSR", binary(PLUS), lambda a, b: np.where(a * b, a + b, 0)),
    "union": generic(
        "ij:CSR ij:CSR -> ij:CSR",
        binary(region("pq", "arith.minimumf %p, %q : f32"), "identity", region("q", "arith.negf %q : f32")),
        lambda a, b: np.where(a * b, np.minimum(a, b), a - b),
    ),
    "difference": generic("ij:CSR ij:CSR -> ij:CSR", binary("{}", "identity"), lambda a, b: np.where(b, 0, a)),
    "select": generic("ij:CSR -> ij:CSR", UPPER, lambda a: np.triu(a, 1)),
    "least_stored": generic(
        "ij:DCSR -> i:SV",
        custom("a", "minimumf"),
        lambda a: np.where(a.any(1), np.where(a, a, np.inf).min(1), 0),
        before=INFINITY,
    ),
    "least_selected": generic(
        "ij:CSR -> i:SV",
        f"{UPPER.replace('%y', '%u')}; {custom('u', 'minimumf')}",
        lambda a: np.where((upper := np.triu(a, 1)).any(1), np.where(upper, a, np.inf).min(1), 0),
        before=INFINITY,
    ),
    "empty": plain("ij -> ij:CSR", "%r = tensor.empty() : {1}", np.zeros_like),
    "min_plus": generic(
        "ij:CSR jk:CSR -> ik",
        f"{binary(PLUS, name='t')}; {custom('t', 'minimumf')}",
        _min_plus,
        start="0x7F800000",
        before=INFINITY,
    ),
}
