"""Frees each tensor on the card after its last use, and counts what the program needs of DRAM."""

from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue

from tilewright.ir import ttnn
from tilewright.ir.chips import Chip
from tilewright.ir.functions import entries
from tilewright.ir.passes import Pass
from tilewright.ir.ttnn import ROW_MAJOR, TILE_SIDE, TTNN_CALLS, bytes_on_card, held_of
from tilewright.ir.types import spec_of


def is_upload(op: Operation) -> bool:
    """Whether it is an upload, or a literal that the host makes for one. These run once even with const-eval off."""
    return isinstance(op, ttnn.UPLOADS) or not op.operands


def is_view(op: Operation) -> bool:
    """Whether the result shares its operand's buffer, as a reshape does that leaves each row or tile where it is."""
    if not isinstance(op, ttnn.Reshape):
        return False
    (*_, rows, columns), (*_, new_rows, new_columns) = spec_of(op.operands[0]).shape, spec_of(op.results[0]).shape
    whole_tiles = rows == new_rows or rows % TILE_SIDE == new_rows % TILE_SIDE == 0
    return columns == new_columns and (whole_tiles or held_of(op.results[0]).layout == ROW_MAJOR)  # type: ignore[union-attr]


def buffer_of(value: SSAValue) -> SSAValue:
    while isinstance(value.owner, Operation) and is_view(value.owner):
        value = value.owner.operands[0]
    return value


def overwritten_by(value: SSAValue) -> SSAValue:
    """The argument whose place it has taken, or else itself."""
    while isinstance(value.owner, ttnn.IN_PLACE):
        value = value.owner.operands[0]
    return value


def is_transient(value: SSAValue) -> bool:
    """Whether the call that makes it must free it."""
    owner = overwritten_by(value).owner
    return isinstance(owner, Operation) and ttnn.PERSISTENT not in owner.attributes


class Deallocate(Pass):
    """Frees each tensor after its last use."""

    name = "deallocate"
    takes = TTNN_CALLS

    def apply_to(self, function: func.FuncOp) -> None:
        block = function.body.block
        last_users = {buffer_of(value): user for user in block.ops for value in user.operands if held_of(value)}
        for buffer, user in last_users.items():
            if is_transient(buffer) and not isinstance(user, func.ReturnOp):
                block.insert_op_after(ttnn.Deallocate.create(operands=[buffer], location=user.location), user)


def _stored_bytes(value: SSAValue) -> int:
    """ttnn stores a grouped convolution's weights as a dense one's, with zeros between the groups."""
    uses = (use.operation for use in value.uses if use.index == 1)
    if (held := held_of(value)) and (user := next((op for op in uses if isinstance(op, ttnn.Conv2d)), None)):
        rows, columns = spec_of(value).shape
        return held.bytes((rows * user.settings["groups"], columns))
    return bytes_on_card(value)


def _in_dram(value: SSAValue) -> int:
    return _stored_bytes(value) if (held := held_of(value)) and held.place == ttnn.DRAM else 0


def footprint(function: func.FuncOp) -> tuple[int, int]:
    """The bytes of DRAM that its weights take, and the most that its activations take at one time."""
    ops = function.body.block.ops
    live = peak = sum(_in_dram(op.results[0]) for op in ops if ttnn.PERSISTENT in op.attributes)
    for op in ops:
        live -= _in_dram(op.operands[0]) if isinstance(op, ttnn.Deallocate) else 0
        live += 0 if is_view(op) else sum(map(_in_dram, filter(is_transient, op.results)))
        peak = max(peak, live)
    return sum(map(_stored_bytes, function.args)), peak


def _size(count: int) -> str:
    return f"{count / 2**30:,.2f} GiB" if count >= 2**30 else f"{count / 2**20:,.2f} MiB"


def shortfall(module: ModuleOp, chip: Chip) -> str | None:
    """Why the program does not fit the chip's DRAM."""
    weights, activations = max(map(footprint, entries(module)), key=sum)
    if weights + activations <= chip.dram_bytes:
        return None
    hint = '\n  hint: weight_dtype="bfp8" nearly halves weights in bf16, and "bfp4" nearly quarters them'
    return (
        f"the model needs {_size(weights)} for its weights and {_size(activations)} for its activations, "
        f"and {chip.name} has {_size(chip.dram_bytes)} of DRAM{hint * (weights > activations)}"
    )
