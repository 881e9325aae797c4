"""An op that is met again takes its result's layout from the first time. Eager is the judge of that."""

import pytest
import torch
from torch import randn
from torch.nn import functional as F
from torch.testing import assert_close

import tilewright as tw

OPS = {
    "a product": lambda x: x @ x.mT,
    "a scalar's type": lambda x: x.long() * 2 + x.long() * 2.0 + x.long() * True,
    "a transposed operand": lambda x: x.mT + 1,
    "a view": lambda x: x[1:, 1:].mT,
    "a reshape that may copy": lambda x: x.reshape(-1),
    "a cast that may copy": lambda x: x.to(torch.float32),
    "contiguous": lambda x: x.contiguous(),
    "a view as another type": lambda x: x.view(torch.int32),
    "a part of a temporary": lambda x: F.pad(x, (1, 1))[:, 2:],
    "an unsafe view": lambda x: F.linear(x[None], x),
}


@pytest.mark.parametrize("op", OPS.values(), ids=OPS)
def test_a_repeated_op_has_eagers_layout_and_shares_what_eager_shares(op):
    def model(x):
        seen = []
        for base in (x.clone(), x.clone(), x.clone(), x.mT.clone(), x.mT.clone()):
            for part in (base, base[1:], base[:-1]):
                y = op(part)
                layout = torch.tensor([*y.stride(), y.storage_offset()])
                y.zero_()
                seen += [y, base.clone(), layout]
                base.add_(x)
        return seen

    assert_close(tw.compile(model, (x := randn(4, 4),))(x), model(x))
