"""A kernel as a custom op of PyTorch's."""

import itertools
import re
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import torch
from xdsl.ir import Operation

from tilewright.errors import CallError, KernelError, OptionError, UnsupportedError
from tilewright.frontends.torch.decompose import trace_function
from tilewright.frontends.torch.importer import Importer
from tilewright.frontends.torch.table import LOWERINGS, Call, to_torch
from tilewright.ir import host, ttkernel
from tilewright.ir.chips import BOARDS, Chip
from tilewright.ir.meaning import meaning_of
from tilewright.ir.tensor import Tensor, build
from tilewright.ir.text import to_text
from tilewright.ir.types import spec_of
from tilewright.kernels.compiled import CompiledKernel, argument_of
from tilewright.kernels.decorator import Kernel
from tilewright.kernels.language.program import Argument

_serial_numbers = itertools.count()


def _no_seed(_: object) -> Tensor:
    raise UnsupportedError("a kernel's reference cannot draw random numbers")


def _meaning(reference: Callable[..., Any], call: Call, operands: Sequence[Tensor]) -> str:
    layouts = [(x.shape, torch.empty(x.shape, device="meta").stride(), to_torch(x.dtype.widened)) for x in operands]
    graph = trace_function(reference, layouts)

    def formula(end: Operation, arguments: list[Tensor]) -> Tensor:
        result = Importer(end, _no_seed).run(graph, [x.widen() for x in arguments], depth=1)
        if not isinstance(result, Tensor) or result.shape != call.shape:
            raise UnsupportedError(f"the kernel's reference must give one tensor of shape {list(call.shape)}")
        return result.to(call.dtype)

    return meaning_of([spec_of(x.value) for x in operands], formula)


def _register(kernel: Kernel, chip: Chip, settings: dict[str, Any]) -> Any:
    if (reference := kernel._reference) is None:
        hint = "  hint: write @kernel(reference=...); it is what the CPU runs, and what a card's accuracy is judged by"
        raise OptionError(f"a kernel in a model needs a reference\n{hint}")

    @lru_cache(maxsize=64)
    def compiled(arguments: tuple[Argument, ...], chip: Chip) -> CompiledKernel:
        return kernel._compile(arguments, settings, chip)

    def like_its_result(tensors: list[torch.Tensor]) -> torch.Tensor:
        arguments = tuple(Argument(tuple(map(int, shape)), dtype) for shape, dtype in map(argument_of, tensors))
        declared = ttkernel.declared(compiled(arguments, chip)._program, ttkernel.Tensor)
        result, *more = (op for op in declared if op["is_result"])
        if more:
            raise KernelError("a kernel in a model must have one result")
        return tensors[0].new_empty(result["shape"], dtype=getattr(torch, result["dtype"]))

    def simulated(tensors: list[torch.Tensor]) -> Any:
        like_its_result(tensors)
        return compiled(tuple(map(argument_of, tensors)), chip)(*tensors)

    def lowering(call: Call, operands: list[Tensor]) -> Tensor:
        arguments, programs = tuple(Argument(x.shape, x.dtype.numpy.name) for x in operands), {}
        # The model's target is not known yet, so each kind of card gets a program.
        for card in ({each.architecture: each for each in BOARDS.values()} | {chip.architecture: chip}).values():
            try:
                programs[card.architecture] = to_text(compiled(arguments, card)._program)
            except KernelError:
                if card is chip:
                    raise
        meaning = _meaning(lambda *tensors: reference(*tensors, **settings), call, operands)
        given = {"version": host.KERNEL_VERSION, "meaning": meaning} | programs
        return build(host.TileKernel, operands, call.shape, [call.dtype], **given)[0]

    name = f"{re.sub('[^A-Za-z0-9]', '_', kernel._function.__name__)}_{next(_serial_numbers)}"
    schema = "(Tensor[] tensors) -> Tensor"
    op = torch.library.custom_op(f"tilewright::{name}", simulated, mutates_args=(), schema=schema)
    op.register_fake(like_its_result)
    LOWERINGS[overload := getattr(torch.ops.tilewright, name).default] = lowering
    return overload


class CustomOp:
    def __init__(self, kernel: Kernel, chip: Chip, settings: dict[str, Any]) -> None:
        self._made_from, self._op = (kernel, chip, settings), _register(kernel, chip, settings)

    def __call__(self, *tensors: Any, **settings: Any) -> Any:
        if settings or not tensors or not all(isinstance(each, torch.Tensor) for each in tensors):
            raise CallError("a custom op takes only torch tensors\n  hint: give the kernel's settings to custom_op")
        return self._op(list(tensors))

    def __reduce__(self) -> Any:
        return CustomOp, self._made_from
