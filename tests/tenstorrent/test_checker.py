"""The checker against plans that are broken on purpose. Each starts from one that it accepts."""

import pytest
import torch

import tilewright as tw
from tilewright.ir import ttnn
from tilewright.ir.functions import entries
from tilewright.ir.ttnn import BLOCK, HEIGHT, L1, Place
from tilewright.targets.tenstorrent.memory.apply import type_at
from tilewright.targets.tenstorrent.memory.checker import replay


def model(x):
    y = x.exp().reshape(2, -1, x.shape[1])
    return (y.tanh() * y.erf()).softmax(-1)


class Program:
    def __init__(self, rows=256, **options):
        self.card = tw.compile(model, (torch.empty(rows, 1024, device="meta"),), target="n150", **options)._artifact
        self.main = entries(self.card.module)[0]
        self.block = self.main.body.block
        self.check()

    def check(self):
        return replay(self.main, self.card.options)

    def op(self, name):
        return next(op for op in self.block.ops if op.name == f"ttnn.{name}")

    def free_of(self, name):
        return next(
            use.operation for use in self.op(name).results[0].uses if isinstance(use.operation, ttnn.Deallocate)
        )

    def move(self, op, *, before):
        self.block.insert_op_before(self.block.detach_op(op), before)

    def place(self, place, *names):
        for name in names:
            result = self.op(name).results[0]
            result._type = type_at(result, place)

    def fails(self, message):
        with pytest.raises(tw.Error, match=message):
            self.check()


def test_order():
    p = Program()
    p.move(p.op("multiply"), before=p.op("erf"))
    p.fails("ttnn.multiply.* comes before its operand")


def test_a_view_used_after_its_buffer_is_freed():
    p = Program()
    p.move(p.free_of("exp"), before=p.op("tanh"))
    p.fails("ttnn.tanh.* has been freed")


def test_a_second_free():
    p = Program()
    free = p.free_of("erf")
    p.block.insert_op_after(free.clone(), free)
    p.fails("ttnn.deallocate.* has been freed")


def test_a_leak():
    p = Program()
    p.block.erase_op(p.free_of("erf"))
    p.fails("ttnn.erf.* never freed")


def test_capacity():
    p = Program(rows=16384, policy="dram")  # each tensor takes 512 KiB of a core
    p.place(L1, "tanh", "erf")
    p.check()
    p.place(L1, "multiply")
    p.fails("ttnn.multiply.* needs 524,288 bytes of L1")


def test_scratch_meets_a_tensor_below_a_hole():
    """The tensors and the scratch would fit, but for where the allocator puts the tensors."""
    p = Program(rows=20480, policy="dram")
    p.place(L1, "multiply")
    p.check()
    p.place(L1, "erf")
    p.fails("ttnn.softmax.* bytes of scratch")


def test_the_cap():
    p = Program(rows=16384, policy="dram", l1_cap=0.5)
    p.place(L1, "tanh", "erf")
    p.fails("ttnn.erf.* scratch")


@pytest.mark.parametrize(
    ("place", "name", "message"),
    [
        (Place(HEIGHT, 8, 1), "multiply", "ttnn.softmax.* does not work on shards"),
        (Place(BLOCK, 8, 16), "erf", "lacks the cores"),
        (Place(HEIGHT, 4, 2), "erf", "lacks the cores"),
        (L1, "exp", "is a view"),
    ],
)
def test_layout_limits(place, name, message):
    p = Program(policy="dram")
    p.place(place, name)
    p.fails(message)


def test_a_trace_s_input_is_not_freed():
    p = Program(trace=True)
    p.block.insert_op_after(ttnn.Deallocate.create(operands=p.op("to_device").results), p.op("exp"))
    p.fails("the next call needs")
