"""Seeded random programs of generics, slices and loops.

Floats hold small whole numbers wherever a sum may be reordered, so every result must equal upstream's exactly.
"""

import math
from random import Random

import numpy as np
from frontends.linalg.functions import Function, is_float, joined, tensor, typed
from frontends.linalg.scalar_cases import bits

ELEMENTS = ("f32", "f32", "f32", "i32", "i32", "i64", "i8", "f64", "f16", "bf16", "i1")
_ON_FLOATS = ("addf", "subf", "mulf", "maximumf", "minimumf", "maxnumf", "minnumf")
_ON_INTEGERS = ("addi", "subi", "muli", "maxsi", "minsi", "maxui", "minui", "andi", "ori", "xori")
_LOOPS = ("d0", "d1", "d2", "d3", "d4")


class RandomProgram(Function):
    def __init__(self, seed):
        super().__init__(f"seed {seed}")
        self.dice = Random(seed)
        self.pick = self.dice.choice
        x = self.argument(tensor([self.size() for _ in range(self.dice.randrange(4))], self.pick(ELEMENTS)))
        steps = [self.structured] * 6 + [self.product] * 2 + [self.slice, self.update, self.pad, self.loop]
        for _ in range(self.dice.randint(1, 3)):
            x = self.pick(steps)(x)
            self.results += [x] * (x not in self.results)
            x = self.tamed(x)

    def chance(self, probability):
        return self.dice.random() < probability

    def size(self):
        return 0 if self.chance(0.02) else self.pick((1, 2, 2, 3, 3, 4, 5, 7))

    def tamed(self, x):
        """Small again, and finite."""
        if not is_float(x.element):
            return x
        five, zero = (self.op(f"arith.constant dense<{n}.0> : {x.type}", x.type) for n in (5, 0))
        rest = self.op(f"arith.remf {x}, {five} : {x.type}", x.type)
        nan = self.op(f"arith.cmpf uno, {rest}, {rest} : {x.type}", tensor(x.shape, "i1"))
        return self.op(f"arith.select {nan}, {zero}, {rest} : {nan.type}, {x.type}", x.type)

    def cast(self, x, type):
        if x.type == type:
            return x
        if x.type == "index":
            return self.cast(self.op(f"arith.index_cast {x} : index to i32", "i32"), type)
        if is_float(x.type) != is_float(type) or (is_float(type) and bits(x.type) == bits(type)):
            # Through a few bits, so that the value is small and the conversion is defined.
            if is_float(x.type):
                rest = self.op(f"arith.remf {x}, {self.constant(8, x.type)} : {x.type}", x.type)
                rest = self.op(f"arith.maxnumf {rest}, {self.constant(-8, x.type)} : {x.type}", x.type)
                return self.cast(self.op(f"arith.fptosi {rest} : {x.type} to i32", "i32"), type)
            small = self.op(f"arith.remsi {self.cast(x, 'i32')}, {self.constant(5, 'i32')} : i32", "i32")
            return self.op(f"arith.sitofp {small} : i32 to {type}", type)
        wider = bits(type) > bits(x.type)
        name = ("truncf", "extf")[wider] if is_float(type) else self.pick(("extsi", "extui")) if wider else "trunci"
        return self.op(f"arith.{name} {x} : {x.type} to {type}", type)

    def binary(self, a, b, names=None):
        name = self.pick(names or (_ON_FLOATS if is_float(a.type) else _ON_INTEGERS))
        return self.op(f"arith.{name} {a}, {b} : {a.type}", a.type)

    def compare(self, a, b):
        test = self.pick(
            ("cmpf ogt", "cmpf ule", "cmpf one") if is_float(a.type) else ("cmpi slt", "cmpi uge", "cmpi eq")
        )
        return self.op(f"arith.{test}, {a}, {b} : {a.type}", "i1")

    def branch(self, condition, type, then, otherwise):
        result = self.op(f"scf.if {condition} -> ({type}) {{", type)
        for arm, end in ((then, "} else {"), (otherwise, "}")):
            value = arm()
            self.lines += [f"scf.yield {typed([value])}", end]
        return result

    def place(self, places):
        if not places:
            return self.constant(self.dice.randrange(3), "index")
        a, b = self.pick(places), self.pick(places)
        op, results = self.pick(
            [("apply", each) for each in ("a", "a - b", "(a - 3) floordiv 2 + b", "(b - a) mod 3", "(a - 2) ceildiv 3")]
            + [("min", "a, b + 1, 3"), ("max", "a - 2, b")]
        )
        return self.op(f"affine.{op} affine_map<(a)[b] -> ({results})>({a})[{b}]", "index")

    def lookup(self, type, places):
        """A read that is out of range where its branch is not taken."""
        table, index = self.argument(tensor([3], type)), self.place(places)
        inside = self.op(f"arith.cmpi ult, {index}, {self.constant(3, 'index')} : index", "i1")

        def read():
            self.lines.append(f'cf.assert {inside}, "inside"')
            return self.op(f"tensor.extract {table}[{index}] : {table.type}", type)

        return self.branch(inside, type, read, lambda: self.constant(1, type))

    def repeated(self, start, step, places):
        """A loop whose length differs from point to point."""
        low, high, by = self.constant(0, "index"), self.place(places), self.constant(self.pick((1, 2)), "index")
        counter, carried = self.fresh("index"), self.fresh(start.type)
        head = f"scf.for {counter} = {low} to {high} step {by} iter_args({carried} = {start}) -> ({start.type}) {{"
        result = self.op(head, start.type)
        value = self.binary(carried, step, ("addf", "maximumf") if is_float(start.type) else None)
        self.lines += [f"scf.yield {typed([value])}", "}"]
        return result

    def scalar(self, type, known, places, depth=2):
        def inner():
            return self.scalar(type, known, places, depth - 1)

        leaves = [lambda: self.cast(self.pick(known), type)] * 6 * bool(known) + [
            lambda: self.constant(self.dice.randint(-2, 3), type),
            lambda: self.cast(self.place(places), type),
            lambda: self.argument(type),
            lambda: self.lookup(type, places),
        ]
        nodes = [lambda: self.binary(inner(), inner())] * 5 + [
            lambda: self.op(f"arith.select {self.compare(inner(), inner())}, {inner()}, {inner()} : {type}", type),
            lambda: self.branch(self.compare(inner(), inner()), type, inner, inner),
            lambda: self.repeated(inner(), inner(), places),
        ]
        return self.pick(nodes if depth and self.chance(0.7) else leaves)()

    def index(self, extents):
        """An affine expression, and a size that holds it."""
        if not extents or self.chance(0.06):
            return str(first := self.dice.randrange(3)), first + self.dice.randint(1, 2)
        a, b = (self.dice.randrange(len(extents)) for _ in range(2))
        if self.chance(0.55) or 0 in extents:  # upstream takes an empty window to reach below zero
            return _LOOPS[a], extents[a]
        k, last = self.dice.randint(2, 3), max(extents[a] - 1, 0)
        sums = "A + B", f"A * {k} + B", f"A + B * {k}", f"A * {extents[b]} + B", "A + 1", f"A * {k}"
        backwards = f"{last} - A", f"{last} - A + B", f"{last} + 1 - (A mod 2) + (B floordiv 2)"
        divided = f"A floordiv {k}", f"A mod {k}", f"(A + B) ceildiv {k}", f"(A * 2 + B) mod {k + 2}"
        text = self.pick((*sums, *backwards, *divided))
        text = text.replace("A", _LOOPS[a]).replace("B", _LOOPS[b])
        python = text.replace("floordiv", "//").replace("mod", "%").replace(f"ceildiv {k}", f"// -{k} * -1")
        values = eval(python, dict(zip(_LOOPS, np.indices([max(n, 1) for n in extents]), strict=False)))
        # It may simplify to a plain loop, which must fit exactly.
        if a == b and "mod" not in text and "floordiv" not in text:
            return _LOOPS[a], extents[a]
        return text, int(values.max()) + 1 + self.chance(0.3)

    def operand(self, extents, element, plain):
        if plain:
            dims = self.dice.sample(range(len(extents)), self.dice.randint(0, len(extents)))
            pairs = [(_LOOPS[dim], extents[dim]) for dim in dims]
        else:
            pairs = [self.index(extents) for _ in range(self.dice.randrange(4))]
        return self.argument(tensor([size for _, size in pairs], element)), [text for text, _ in pairs]

    def loops_around(self, x):
        extents = [*x.shape, *(self.size() for _ in range(self.dice.randint(0, min(2, 5 - len(x.shape)))))]
        order = self.dice.sample(range(len(extents)), len(extents))
        return [extents[dim] for dim in order], (x, [_LOOPS[order.index(dim)] for dim in range(len(x.shape))])

    def nest(self, extents, ins, outs, body):
        loops = _LOOPS[: len(extents)]
        if missing := [dim for dim, loop in enumerate(loops) if all(loop not in indices for _, indices in ins + outs)]:
            ins.append(
                (self.argument(tensor([extents[dim] for dim in missing], "i8")), [loops[dim] for dim in missing])
            )
        results = self.generic(loops, ins, outs, lambda *scalars: body(scalars[: len(ins)], scalars[len(ins) :]))
        self.results += results
        return self.pick(results)

    def structured(self, x):
        extents, first = self.loops_around(x)
        count = self.dice.randrange(3)
        ins = [first, *(self.operand(extents, self.pick(ELEMENTS), self.chance(0.4)) for _ in range(count))]
        outs = [self.operand(extents, self.pick(ELEMENTS), self.chance(0.7)) for _ in range(self.pick((1, 1, 2, 3)))]

        def one(given, carried, own, places):
            term = self.scalar(own.type, given, places)
            if self.chance(0.2):
                return term
            if self.chance(0.6):
                names = [name for name in _ON_FLOATS if name != "mulf"] if is_float(own.type) else None
                return self.binary(*self.dice.sample((own, term), 2), names)
            # The result sees the order. Two uses keep it from being a product, which could be reordered.
            seen = self.scalar(own.type, carried, places)
            return self.binary(self.binary(own, seen), term, ("subf", "maxnumf") if is_float(own.type) else None)

        def body(given, carried):
            places = [self.op(f"linalg.index {dim} : index", "index") for dim in range(len(extents))]
            return [one(given, carried, own, places) for own in carried]

        return self.nest(extents, ins, outs, body)

    def product(self, x):
        """A contraction or a convolution, in any layout."""
        extents, first = self.loops_around(x)
        if 0 in extents:
            return self.structured(x)
        element = self.pick(("f32", "f32", "i32", "f64"))
        out = self.operand(extents, element, plain=True)
        kept = [dim for dim in range(len(extents)) if _LOOPS[dim] in out[1]]
        reduced, pairs = [dim for dim in range(len(extents)) if dim not in kept], []
        self.dice.shuffle(reduced)
        for dim in kept:
            if reduced and self.chance(0.6):
                tap, stride, dilation = reduced.pop(), self.dice.randint(1, 3), self.dice.randint(1, 2)
                reach = max((extents[dim] - 1) * stride + (extents[tap] - 1) * dilation, 0)
                pairs.append((f"d{dim} * {stride} + d{tap} * {dilation}", reach + self.dice.randint(1, 2)))
            elif self.chance(0.6):
                pairs.append((_LOOPS[dim], extents[dim]))
        pairs += [(_LOOPS[dim], extents[dim]) for dim in reduced if self.chance(0.8)]
        self.dice.shuffle(pairs)
        image = self.argument(tensor([size for _, size in pairs], element)), [text for text, _ in pairs]
        suffix = "f" if is_float(element) else "i"

        def body(given, carried):
            if self.chance(0.25):
                return [self.binary(carried[0], given[0], ("addf", "maximumf") if suffix == "f" else ("addi", "maxsi"))]
            factors = self.dice.sample((given[0], self.cast(given[1], element)), 2)
            return [self.binary(carried[0], self.binary(*factors, [f"mul{suffix}"]), [f"add{suffix}"])]

        return self.nest(
            extents, [image, self.operand(extents, element, True) if self.chance(0.5) else first], [out], body
        )

    def window(self, x):
        """The text of a slice, and its type."""
        offsets, sizes, strides = [], [], []
        for size in x.shape:
            offset, stride = self.dice.randrange(size), self.pick((1, 1, 1, 2, 3))
            sizes.append(self.dice.randint(1, (size - offset - 1) // stride + 1))
            offsets.append(self.argument("index", offset) if self.chance(0.3) else offset)
            strides.append(self.argument("index", stride) if self.chance(0.15) else stride)
        # Upstream crashes if a slice drops a dimension, and has a stride that is a value or that steps nowhere.
        can_drop = all(by == 1 or (n > 1 and isinstance(by, int)) for n, by in zip(sizes, strides, strict=True))
        kept = [size for size in sizes if size != 1 or not can_drop or self.chance(0.5)]
        return f"[{joined(offsets)}] [{joined(sizes)}] [{joined(strides)}]", tensor(kept, x.element)

    def slice(self, x):
        if not x.shape or 0 in x.shape:
            return x
        window, type = self.window(x)
        return self.op(f"tensor.extract_slice {x}{window} : {x.type} to {type}", type)

    def update(self, x):
        if not x.shape or 0 in x.shape:
            return x
        window, type = self.window(x)
        return self.op(f"tensor.insert_slice {self.argument(type)} into {x}{window} : {type} into {x.type}", x.type)

    def pad(self, x):
        if not x.shape or 0 in x.shape:
            return x
        low, high = ([self.dice.randrange(3) for _ in x.shape] for _ in range(2))
        type = tensor(map(sum, zip(x.shape, low, high, strict=True)), x.element)
        result = self.op(f"tensor.pad {x} low[{joined(low)}] high[{joined(high)}] {{", type)
        indices = [self.fresh("index") for _ in x.shape]
        self.lines.append(f"^bb0({joined(f'{each}: index' for each in indices)}):")
        value = self.scalar(x.element, indices, indices, 1)
        self.lines += [f"tensor.yield {typed([value])}", f"}} : {x.type} to {type}"]
        return result

    def loop(self, x):
        if not math.prod(x.shape):
            return x
        low, high, by = (
            self.constant(0, "index"),
            self.argument("index", self.dice.randrange(4)),
            self.constant(1, "index"),
        )
        carried = self.fresh(x.type)
        head = f"scf.for {self.fresh('index')} = {low} to {high} step {by} iter_args({carried} = {x}) -> ({x.type}) {{"
        result = self.op(head, x.type)
        value = self.binary(self.update(carried), x)
        self.lines += [f"scf.yield {typed([value])}", "}"]
        return result
