"""Builds TTNN ops, and converts each operand to the side, format and layout that its user wants."""

from typing import Any

from xdsl.ir import Block, Operation, SSAValue

from tilewright.dtypes import I32, DType, Number, Shape
from tilewright.graph.rewrite import Rules
from tilewright.graph.simplify import splat
from tilewright.ir import shapes, ttir, ttnn
from tilewright.ir.definition import INT32_ARRAY, TableOp, as_written
from tilewright.ir.host import WHY_F32
from tilewright.ir.tensor import Tensor
from tilewright.ir.ttnn import ROW_MAJOR, TILE, Held, card_type, held_of
from tilewright.ir.types import spec_of
from tilewright.targets.tenstorrent.buffers import RESULT, Buffer
from tilewright.targets.tenstorrent.choices import l1_limit, precision_of
from tilewright.targets.tenstorrent.demands import Site
from tilewright.targets.tenstorrent.options import CardOptions
from tilewright.targets.tenstorrent.rounding import LARGEST_BF16

#: A lowering takes a `Lowerer`, the op's result and operands, and its settings by keyword. It may look back at the ops
#: that made its operands and do their work too, since what is then unused is dropped; or return None, for the next one.
LOWERINGS = Rules()
lowers = LOWERINGS.on


def from_back(dim: int, x: Tensor) -> int:
    """The same dimension of the tensor as the card holds it."""
    return shapes.axis(dim, x.rank) + len(on_card(x.shape)) - x.rank


def on_card(shape: Shape) -> Shape:
    """A tile has rows and columns, so every tensor on the card has at least those."""
    return (1,) * (2 - len(shape)) + shape


def held(value: SSAValue) -> Held:
    found = held_of(value)
    assert found is not None
    return found


class Lowerer:
    def __init__(self, block: Block, fixed: set[SSAValue], options: CardOptions, *, is_step: bool) -> None:
        self.block, self.chip, self._options = block, options.chip, options
        #: Whether the function has resident arguments, as a step of generation does, and whether it will be traced.
        self.is_step, self.traced = is_step, options.trace
        #: What one op may use of L1, and what its scratch should keep to, so that tensors have the rest.
        self.l1_limit = l1_limit(options)
        self.scratch_budget = self.l1_limit // 3
        #: The TTIR values that depend only on the weights.
        self.fixed = fixed
        #: For each TTIR value, its first copy and those converted from it. The host's is under None.
        self.copies: dict[SSAValue, dict[Held | None, SSAValue]] = {}
        self._zeros: dict[object, SSAValue] = {}

    def stand_for(self, op: Operation) -> None:
        """What is built next has the TTIR op's location, and the precision that was chosen for it."""
        self.location, self.precision = op.location, precision_of(op, self._options)
        self._why_f32 = op.attributes.get(WHY_F32)

    @property
    def compute(self) -> dict[str, Any]:
        return {"math_fidelity": self.precision.math_fidelity, "fp32_dest_acc_en": self.precision.fp32_accumulation}

    @property
    def compute_in_its_format(self) -> dict[str, Any]:
        """For the ops whose kernels for f32 need f32 in Dst."""
        return self.compute | ({"fp32_dest_acc_en": True} if self.precision.activation_dtype == "f32" else {})

    def format_of(self, dtype: DType) -> str:
        """A bool is held as a float that is 0 or 1."""
        return "i32" if dtype is I32 else self.precision.activation_dtype

    def insert(self, op: type[TableOp], operands: list[Any], type: Any, **settings: Any) -> SSAValue:
        properties = {key: op.SETTINGS[key].encode(value) for key, value in settings.items() if value is not None}
        if op.SEGMENTED:
            properties["operandSegmentSizes"] = INT32_ARRAY.encode([int(each is not None) for each in operands])
        given = [each for each in operands if each is not None]
        made: Operation = op.create(operands=given, result_types=[type], properties=properties, location=self.location)
        if self._why_f32 and (result := held_of(made.results[0])) and result.format == "f32":
            made.attributes[WHY_F32] = self._why_f32
        self.block.add_op(made)
        return made.results[0]

    def make(
        self,
        op: type[TableOp],
        operands: list[Any],
        out: Tensor,
        shape: Shape | None = None,
        how: Held | None = None,
        /,
        **settings: Any,
    ) -> SSAValue:
        """An op whose result is by default shaped as ``out``, and held as its first operand is."""
        type = card_type(shape or on_card(out.shape), out.dtype, how or held(operands[0]))
        return self.insert(op, operands, type, **settings)

    def site(self, op: type[TableOp], operands: list[Buffer | None], out: Tensor, settings: dict[str, Any]) -> Site:
        """An op that is yet to be made, with its tensors in DRAM."""
        assert operands[0] is not None
        result = Buffer(RESULT, on_card(out.shape), Held(operands[0].held.format))
        defaults = {name: setting.default for name, setting in op.SETTINGS.items() if not setting.required}
        return Site(op, tuple(operands), result, tuple((defaults | settings).items()), self.chip)

    def reshape(self, value: SSAValue, shape: Shape) -> SSAValue:
        type = card_type(shape, spec_of(value).dtype, held(value))
        return value if spec_of(value).shape == shape else self.insert(ttnn.Reshape, [value], type)

    def host(self, x: Tensor) -> SSAValue:
        copies = self.copies[x.value]
        if None not in copies:
            first = next(iter(copies.values()), None) or self.card(x)
            copies[None] = self.insert(ttnn.FromDevice, [first], x.value.type)
        return copies[None]

    def layout_of(self, x: Tensor) -> str:
        """The layout that it already has, for an op that takes either."""
        return next((each.layout for each in self.copies[x.value] if each), TILE)

    def as_made(self, x: Tensor) -> SSAValue:
        """With no conversion, if it was made on the card or stays there."""
        how, first = next(iter(self.copies[x.value].items()), (None, None))
        return first if how and first else self.card(x)

    def card(self, x: Tensor, format: str | None = None, layout: str = TILE) -> SSAValue:
        wanted, copies = Held(format or self.format_of(x.dtype), layout), self.copies[x.value]
        if wanted not in copies:
            type, first = card_type(on_card(x.shape), x.dtype, wanted), next(iter(copies), None)
            if isinstance(x.value.owner, ttir.Full):
                copies[wanted] = self.insert(ttnn.Full, [], type, fill_value=self.number(x))
            elif first is None:
                copies[wanted] = self.insert(ttnn.ToDevice, [copies[None]], type)
            elif first.format == wanted.format:
                copies[wanted] = self.insert(ttnn.ToLayout, [copies[first]], type)
            elif layout == ROW_MAJOR:
                copies[wanted] = self.insert(ttnn.ToLayout, [self.card(x, wanted.format)], type)
            else:
                copies[wanted] = self.insert(ttnn.Typecast, [self.card(x, first.format)], type)
        return copies[wanted]

    def is_uploaded_once(self, x: Tensor) -> bool:
        """Whether it is a weight that the host prepares."""
        is_hosts = next(iter(self.copies[x.value]), True) is None
        return x.value in self.fixed and is_hosts and self._options.const_eval == "host"

    def in_banks(self, x: Tensor, format: str) -> SSAValue:
        """A weight that is uploaded once, with its columns sharded over the banks of DRAM."""
        wanted, copies = Held(format, banks=self.chip.dram_banks), self.copies[x.value]
        if wanted not in copies:
            copies[wanted] = self.insert(ttnn.ToDevice, [copies[None]], card_type(on_card(x.shape), x.dtype, wanted))
        return copies[wanted]

    def zeros(self, shape: Shape, dtype: DType, banks: int = 0) -> SSAValue:
        type = card_type(shape, dtype, Held(self.format_of(dtype), banks=banks))
        if type not in self._zeros:
            self._zeros[type] = self.insert(ttnn.Full, [], type, fill_value=0.0)
        return self._zeros[type]

    def weight(self, x: Tensor) -> SSAValue:
        """The right operand of a product."""
        return self.card(x, self.precision.weight_dtype if x.value in self.fixed else None)

    def number(self, x: Tensor) -> Number | None:
        """The value of a constant that an op can take as a Python number."""
        value = splat(x) if isinstance(x.value.owner, ttir.Full) else None
        return value if value is None or x.dtype is I32 else finite_on_card(float(value))


def finite_on_card(value: float) -> float:
    """A finite number stays so, though bf16 would round the largest f32 to infinity."""
    return as_written(max(-LARGEST_BF16, min(value, LARGEST_BF16))) if abs(value) < float("inf") else value
