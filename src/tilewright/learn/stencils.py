"""Stencil programs, as the linalg text that another compiler might hand over."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import product

Offset = tuple[int, ...]


def star(rank: int, radius: int) -> list[Offset]:
    """The points along each axis, as in a Laplacian."""
    return [each for each in box(rank, radius) if sum(map(bool, each)) <= 1]


def box(rank: int, radius: int) -> list[Offset]:
    return list(product(range(-radius, radius + 1), repeat=rank))


def _type(shape: Sequence[int]) -> str:
    return f"tensor<{'x'.join(map(str, shape))}xf32>"


def _sweep(step: int, shape: Sequence[int], inner: Sequence[int], taps: Mapping[Offset, float]) -> Iterator[str]:
    radius, rank, kind = (shape[0] - inner[0]) // 2, len(shape), _type(inner)
    for number, offset in enumerate(taps):
        window = f"{[radius + each for each in offset]} {list(inner)} {[1] * rank}"
        yield f"%in{step}_{number} = tensor.extract_slice %grid{step}{window} : {_type(shape)} to {kind}"
    dims, count = ", ".join(f"d{n}" for n in range(rank)), len(taps)
    maps, parallel = ", ".join([f"affine_map<({dims}) -> ({dims})>"] * (count + 1)), ", ".join(['"parallel"'] * rank)
    yield f"%empty{step} = tensor.empty() : {kind}"
    yield f"%grid{step + 1} = linalg.generic {{indexing_maps = [{maps}], iterator_types = [{parallel}]}}"
    yield f"    ins({', '.join(f'%in{step}_{n}' for n in range(count))} : {', '.join([kind] * count)})"
    yield f"    outs(%empty{step} : {kind}) {{"
    yield f"^bb0({', '.join(f'%x{n}: f32' for n in range(count))}, %out: f32):"
    for n, weight in enumerate(taps.values()):
        yield f"  %weight{n} = arith.constant {weight:e} : f32"
        yield f"  %{'term' if n else 'sum'}{n} = arith.mulf %x{n}, %weight{n} : f32"
        yield from [f"  %sum{n} = arith.addf %sum{n - 1}, %term{n} : f32"] * bool(n)
    yield from (f"  linalg.yield %sum{count - 1} : f32", f"}} -> {kind}")


def stencil(shape: Sequence[int], taps: Mapping[Offset, float], sweeps: int = 1) -> str:
    """Each sweep is a weighted sum of neighbours, over the points that have them all. The result has that shape."""
    radius = max(abs(each) for offset in taps for each in offset)
    shapes = [[size + 2 * radius * left for size in shape] for left in range(sweeps, -1, -1)]
    lines = [line for step in range(sweeps) for line in _sweep(step, shapes[step], shapes[step + 1], taps)]
    body = "".join(f"  {line}\n" for line in (*lines, f"return %grid{sweeps} : {_type(shape)}"))
    return f"func.func @main(%grid0: {_type(shapes[0])}) -> {_type(shape)} {{\n{body}}}\n"
