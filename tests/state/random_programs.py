"""Seeded programs of views, in-place ops and state, each compared with eager over several calls.

``python tests/state/random_programs.py FIRST LAST`` runs those seeds, and prints what became of them.
"""

import copy
import linecache
import logging
import random
import sys
import warnings
from collections import Counter

import torch
from torch import nn

import tilewright as tw

VIEWS = [
    "{a}.t()",
    "{a}.mT",
    "{a}[1:]",
    "{a}[::2]",
    "{a}[..., 1:3]",
    "{a}[0]",
    "{a}[..., -1]",
    "{a}[None]",
    "{a}.squeeze()",
    "{a}.view(-1)",
    "{a}.reshape(-1)",
    "{a}.reshape(2, -1)",
    "{a}.flatten()",
    "{a}.ravel()",
    "{a}.contiguous()",
    "{a}.detach()",
    "{a}.data",
    "{a}.float()",
    "{a}.to({b})",
    "{a}.type_as({b})",
    "{a}.view_as({b})",
    "{a}.expand_as({b})",
    "{a}.expand(2, *{a}.shape)[1]",
    "{a}.diagonal()",
    "{a}.narrow(-1, 1, 2)",
    "{a}.movedim(0, -1)",
    "{a}.unflatten(-1, (2, -1))",
    "{a}.chunk(2, -1)[1]",
    "{a}.split(1)[1]",
    "{a}.unbind(-1)[0]",
    "{a}.tensor_split(2)[0]",
    "{a}.unfold(-1, 2, 3)",
    "{a}.unfold(0, 2, 1)[1]",
    "{a}.as_strided((2, 2), {a}.stride())",
    "{a}.sum_to_size({a}.shape)",
    "torch.einsum('ij->ji', {a})",
    "torch.einsum('ii->i', {a})",
    "torch.broadcast_tensors({a}, {b})[0]",
    "torch.broadcast_tensors({a}, {b})[1]",
    "torch.atleast_2d({a})",
    "torch.meshgrid({a}, {b}, indexing='ij')[0][:, 0]",
    "torch.dropout({a}, 0.5, False)",
    "torch.nn.functional.dropout({a}, 0.0)",
]
FRESH = ["{a} + {k}", "{a} - {b}", "-{a}", "{a}.clone()", "{a}.flip(0)", "{a}.amax(0)", "torch.maximum({a}, {b})"]
WRITES = [
    "{a}.add_({k})",
    "{a} -= {k}",
    "{a}.neg_()",
    "{a}.sub_({b})",
    "{a}.copy_({b})",
    "{a}.fill_({k})",
    "{a}.clamp_(-2, 5)",
    "{a}.relu_()",
    "{a}.tril_()",
    "{a}.masked_fill_({a} > {k}, -1)",
    "{a}[0] = {k}",
    "{a}[..., 1] += {k}",
    "{a}[torch.tensor([1, 0])] = {b}.amin()",
    "{a}.index_fill_(0, torch.tensor([1]), {k})",
    "torch.add({b}, {k}, out={a})",
    "torch._foreach_add_([{a}], {k})",
]
STATE = [
    "self.total = self.total + {a}.amax()",
    "self.plain = self.plain - {a}.amin()",
    "self.held['sum'] = self.held['sum'] + {k}",
    "self.total.data = self.total + {k}",
    "self.last = {a} + 0",
    "{fresh}.t_()",
    "{fresh}.unsqueeze_(0)",
    "{fresh}.data = {fresh} + {k}",
]
HELD = ["self.grid", "self.twin", "self.row", "self.total", "self.plain", "self.held['sum']"]
LAYOUTS = [
    lambda x: x,
    lambda x: x.t().contiguous().t(),
    lambda x: torch.stack([x, x], -1)[..., 0],
]
WAYS = ("program", "backend", "step", "card")


class Model(nn.Module):
    def __init__(self, shares):
        super().__init__()
        self.scale, grid = nn.Parameter(torch.ones(())), torch.arange(16.0).view(4, 4) - 8
        self.register_buffer("grid", grid)
        self.register_buffer("twin", grid if shares == "twin" else grid + 1)
        self.register_buffer("row", grid[1] if shares == "row" else grid[1] + 2)
        self.register_buffer("total", torch.zeros(4))
        self.plain, self.held, self.last = torch.ones(4, 4), {"sum": torch.ones(2, 4)}, None

    def state(self):
        return [*self.buffers(), self.plain, self.held["sum"], self.last, self.scale.detach()]


def arguments(rng, layouts):
    values = (torch.tensor([[float(rng.randint(-9, 9)) for _ in range(4)] for _ in range(4)]) for _ in layouts)
    return [layout(x) for layout, x in zip(layouts, values, strict=True)]


def forward_of(lines, results):
    text = "\n    ".join(["def forward(self, x, y):", *lines, f"return [{', '.join(results)}]"]) + "\n"
    name = f"<program {hash(text)}>"
    linecache.cache[name] = len(text), None, text.splitlines(True), name
    exec(compile(text, name, "exec"), namespace := {"torch": torch, "__name__": "programs"})
    return text, namespace["forward"]


def program_for(seed):
    """Each line is kept if eager takes it."""
    rng = random.Random(seed)
    shares, layouts = rng.choice(["twin", "row", None, None]), [rng.choice(LAYOUTS[:1] * 3 + LAYOUTS) for _ in "xy"]
    names, fresh, lines = ["x", "y", *rng.sample(HELD, 2)], ["(x + 1)"], []
    while len(lines) < 3 + seed % 8:
        kind = rng.choices([VIEWS, FRESH, WRITES, STATE], [4, 1.5, 4, 0.7])[0]
        a, b = rng.choice(names[-2:] + names), rng.choice(names)
        line = rng.choice(kind).format(a=a, b=b, k=rng.randint(1, 3), fresh=rng.choice(fresh))
        made = [f"v{len(lines)}"] * (kind in (VIEWS, FRESH))
        line = f"{made[0]} = {line}" if made else line
        try:
            forward_of([*lines, line], [])[1](Model(shares), *arguments(random.Random(0), layouts))
        except (RuntimeError, IndexError, ValueError):
            continue
        lines, names, fresh = [*lines, line], names + made, fresh + made * (kind is FRESH)
    return rng, shares, layouts, *forward_of(lines, [f"{name} * self.scale" for name in rng.sample(names, 3)])


def loss_of(results, _):
    return sum((x * (number + 1)).sum() for number, x in enumerate(results)) / 64


def eager_step(model):
    optimizer = torch.optim.SGD(model.parameters(), 2**-8)

    def step(x, y):
        optimizer.zero_grad()
        (loss := loss_of(model(x, y), None)).backward()
        optimizer.step()
        return loss.detach()

    return step


def compiled(way, model, example):
    if way == "backend":
        torch.compiler.reset()
        return torch.compile(model, backend="tilewright")
    if way == "step":
        step = tw.compile_step(model, loss_of, torch.optim.SGD(model.parameters(), 2**-8), (*example, example[0]))
        return lambda x, y: step(x, y, torch.zeros(4, 4))
    return tw.compile(model, example, **{"target": "n150", "device": "sim"} if way == "card" else {})


def run(way, model, function, calls):
    """All that can be seen after each call."""
    for args in copy.deepcopy(calls):
        with torch.set_grad_enabled(way == "step"):
            results = function(*args)
        yield copy.deepcopy([results, args, model.state()])


def outcome(seed):
    """It raises for a silent difference. Each seed goes one way, and its last call may have other strides."""
    way, (rng, shares, layouts, text, forward) = WAYS[seed // 8 % len(WAYS)], program_for(seed)
    calls = [arguments(rng, each) for each in (layouts, layouts, [rng.choice(LAYOUTS) for _ in layouts])]
    ours, theirs, dynamos = (type("Program", (Model,), {"forward": forward})(shares) for _ in range(3))
    wanted = []
    try:
        wanted += run(way, theirs, eager_step(theirs) if way == "step" else theirs, calls)
    except (RuntimeError, IndexError):  # for the last strides, a gradient, or state that has been resized
        calls = calls[: len(wanted)]
    if not calls:
        return way, "eager raises"
    close = {"atol": 0.51, "rtol": 0.01} if way == "card" else {"atol": 1e-4, "rtol": 1e-5}
    try:
        for found, expected in zip(run(way, ours, compiled(way, ours, calls[0]), calls), wanted, strict=True):
            torch.testing.assert_close(found, expected, **close, msg=lambda said: f"seed {seed}, {way}:\n{text}{said}")
    except tw.Error as error:
        return way, f"refused: {str(error).partition(chr(10))[0]}"
    except (AssertionError, RuntimeError):
        if way == "backend" and not dynamo_is_right(dynamos, calls, wanted):
            return way, "Dynamo itself differs"
        raise
    return way, "same"


def dynamo_is_right(model, calls, wanted):
    torch.compiler.reset()
    try:
        torch.testing.assert_close(list(run("backend", model, torch.compile(model, backend="eager"), calls)), wanted)
    except (AssertionError, RuntimeError):
        return False
    return True


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable()
    counts = Counter()
    for seed in range(*map(int, sys.argv[1:])):
        try:
            way, result = outcome(seed)
            counts[way, result.partition(":")[0]] += 1
            print(f"{seed} {way}: {result}") if result != "same" else None
        except Exception as error:
            counts["all", "WRONG"] += 1
            print(f"WRONG {seed}: {type(error).__name__}: {error}", flush=True)
    print(*(f"{way}, {result}: {count}" for (way, result), count in sorted(counts.items())), sep="\n")
