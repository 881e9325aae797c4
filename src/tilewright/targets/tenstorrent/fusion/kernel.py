"""The kernel for a tree, in the language that users write. Each core takes a run of the result's tiles."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from tilewright.dtypes import Shape
from tilewright.kernels import declarations as make
from tilewright.kernels.language.intrinsics import INTRINSICS
from tilewright.kernels.language.intrinsics import NAMESPACE as tk
from tilewright.targets.tenstorrent.fusion.views import TileMap

#: The tiles that one acquire gives, with 32 bits in Dst.
DST_TILES = 4


class Read(NamedTuple):
    #: Which argument. None for a sign: −1 where the map gives page 0, and 1 elsewhere.
    argument: int | None
    pages: TileMap


class Formula(NamedTuple):
    call: str
    #: In the order in which to compute them, each with its position in the call.
    operands: tuple[tuple[int, "Formula | Read"], ...]
    numbers: tuple[float, ...]


@make.inline
def _page_for(tile: Any, pages: Any, count: Any) -> Any:
    page = pages.first
    for divisor, size, stride in pages.terms:
        page += (tile // divisor % size if divisor * size < count else tile // divisor) * stride
    return page


def _reads(formula: Formula | Read) -> Iterator[Read]:
    if isinstance(formula, Formula):
        yield from (each for _, operand in formula.operands for each in _reads(operand))
    elif formula.argument is not None:
        yield formula


def _steps(formula: Formula | Read, dst: int, buffers: dict[Any, Any]) -> Iterator[tuple[Any, tuple[Any, ...]]]:
    """The calls that leave its value in that tile of Dst, and use none below it. ``buffers[None]`` holds zeros."""
    if isinstance(formula, Formula):
        places = [0] * len(formula.operands)
        for place, (position, operand) in enumerate(formula.operands, dst):
            places[position] = place
            yield from _steps(operand, place, buffers)
        yield INTRINSICS[formula.call], (*(places if places[1:] else ()), dst, *formula.numbers)
    elif formula.argument is None:
        yield None, (formula.pages, dst)
    elif formula.pages.spread == "row":  # unary_bcast cannot, with 32 bits in Dst
        yield tk.add_tiles_bcast_rows, (buffers[None], buffers[formula], 0, 0, dst)
    elif formula.pages.spread:
        yield tk.unary_bcast, (formula.pages.spread, buffers[formula], 0, dst)
    else:
        yield tk.copy_tile, (buffers[formula], 0, dst)


def fused(*tensors: make.Tensor, formula: Formula | Read, shape: Shape) -> make.Tensor:
    out = make.empty(shape)
    buffers = {read: make.circular_buffer("bf16", 2) for read in dict.fromkeys(_reads(formula))}
    inputs = [(tensors[read.argument or 0], read.pages, cb) for read, cb in buffers.items()]
    zeros = make.circular_buffer("bf16", 1) if any(read.pages.spread == "row" for read in buffers) else None
    results, steps = make.circular_buffer("bf16", 2), list(_steps(formula, 0, {**buffers, None: zeros}))
    run: Any = make.share(tiles := out.pages)
    first, count = run

    @make.single(fp32_dest_acc=True)  # type: ignore[untyped-decorator]
    def body() -> None:
        if zeros is not None:
            tk.cb_reserve_back(zeros, 1)
            tk.fill_page(zeros, tk.get_write_ptr(zeros), 0)
            tk.cb_push_back(zeros, 1)
            tk.cb_wait_front(zeros, 1)
        for tile in range(first, first + count):
            for operand, pages, operands in inputs:
                tk.cb_reserve_back(operands, 1)
                tk.noc_async_read_page(_page_for(tile, pages, tiles), operand, tk.get_write_ptr(operands))
            tk.noc_async_read_barrier()
            for _, _, operands in inputs:
                tk.cb_push_back(operands, 1)
                tk.cb_wait_front(operands, 1)
            tk.tile_regs_acquire()
            for call, arguments in steps:
                if call is not None:
                    call(*arguments)
                elif _page_for(tile, arguments[0], tiles) == 0:
                    tk.fill_tile(arguments[1], -1)
                else:
                    tk.fill_tile(arguments[1], 1)
            tk.tile_regs_commit()
            for _, _, operands in inputs:
                tk.cb_pop_front(operands, 1)
            tk.cb_reserve_back(results, 1)
            tk.tile_regs_wait()
            tk.pack_tile(0, results)
            tk.tile_regs_release()
            tk.cb_push_back(results, 1)
            tk.cb_wait_front(results, 1)
            tk.noc_async_write_page(tile, out, tk.get_read_ptr(results))
            tk.noc_async_writes_flushed()
            tk.cb_pop_front(results, 1)
        tk.noc_async_write_barrier()
        if zeros is not None:
            tk.cb_pop_front(zeros, 1)

    return out
