"""Equations on tensors.

Whatever is named f, g, v or w depends only on weights, so work on those alone is free. Such work is never taken apart
again, which is why the rules come to an end.
"""

from tilewright.egraph.rules import both_ways, one_way
from tilewright.graph.algebra.operators import ELEMENTWISE

#: The names that match only what depends on weights alone.
WEIGHTS = frozenset("fgvw")

_ELEMENTWISE = """
a + b == b + a if not is_weight(b)
a * b == b * a if not is_weight(b)
a * 1 == a
a + 0 == a
a - b == a + b * -1
a + b * -1 == a - b
-a == a * -1
a / b == a * reciprocal(b) if size(b) < size(a)
a * reciprocal(b) == a / b
(a + f) + g == a + (f + g)
(a + f) + b == (a + b) + f if not is_weight(b)
(a + b) + c == a + (b + c) if not (is_weight(a) or is_weight(b) or is_weight(c))
(a * b) * c == a * (b * c) if size(b) < size(a) and size(c) < size(a)
(a * b) * c == (a * c) * b if size(a) <= size(b) and size(c) < size(b)
a * b + a * c == a * (b + c)
a * f + b * f == (a + b) * f
a * f + a == a * (f + 1)
"""

_PRODUCTS = """
a @ b + a @ c == a @ (b + c)
a @ c + b @ c == (a + b) @ c
a @ w + a == a @ (w + eye_like(w))
a @ b + f == linear(a, b, f)
(a * s) @ b == a @ (transpose(s) * b) if rows(s) == 1
a @ (b * s) == (a * transpose(s)) @ b if columns(s) == 1
transpose(transpose(a)) == a
concat(a @ b, a @ c, d) == a @ concat(b, c, d) if d == -1
normalize(a, n) * f + g == affine_norm(a, f, g, n)
"""

_PRODUCTS_BOTH_WAYS = """
(a @ b) @ c == a @ (b @ c)
(a @ b) * s == a @ (b * s) if rows(s) == 1
(a @ b) * s == (a * s) @ b if columns(s) == 1 and (size(s) > 1 or not (is_weight(s) and is_weight(b)))
transpose(a @ b) == transpose(b) @ transpose(a)
"""

_CONVOLUTIONS = """
conv(x, w, p) + f == biased_conv(x, w, f, p)
conv(x, w, p) * f == conv(x, w * per_filter(f), p)
conv(x * f, w, p) == conv(x, w * per_channel(f, w, p), p)
conv(x, w, p) + conv(y, w, p) == conv(x + y, w, p) if shape(x) == shape(y)
conv(x, w, p) + conv(x, v, q) == conv(x, w + enlarged(v, q, w, p), p)
conv(x, w, p) + x == conv(x, w + identity_like(w, p), p)
conv(x, w, p) + x * f == conv(x, w + identity_like(w, p) * per_filter(f), p)
conv(conv(x, v, q), w, p) == conv(x, composed(w, v), q) if is_pointwise(w, p) and groups(q) == 1
conv(conv(x, v, q), w, p) == conv(x, composed(w, v), p) if is_pointwise(v, q) and groups(p) == 1
concat(conv(x, v, p), conv(x, w, p), d) == conv(x, stacked(v, w), p) if d == -1 and groups(p) == 1
slice(conv(x, w, p), c) == conv(x, filters(w, c), p) if axis(c) == -1 and groups(p) == 1
"""

#: A sum is taken apart only if one part has been rounded already. Else ``x - mean``, which is exact, would become a
#: difference of two large and rounded numbers. Each is such a part, and the condition on which it is.
_ROUNDED_IMAGES = ("conv(x, v, q)", "True"), ("x * s", "size(s) > 1")
_ROUNDED = *_ROUNDED_IMAGES, ("a @ c", "True"), ("(a + c)", "True"), ("normalize(a, n)", "True")

_DISTRIBUTING = """
({0} + b) * g == {0} * g + b * g if {1}
({0} + b) @ w == ({0}) @ w + rows_for(b, w) @ w if {1}
w @ ({0} + b) == w @ ({0}) + w @ b if {1}
sum({0} + b, d) == sum({0}, d) + sum(stretched(b, {0}, d), d) if {1}
mean({0} + b, d) == mean({0}, d) + mean(b, d) if {1}
"""

_SHIFTED_IMAGES = """
conv({0} + f, w, p) == conv({0}, w, p) + filter_sums(w * per_channel(f, w, p)) if is_unpadded(p) and {1}
"""

#: For each of sum, mean and slice.
_NARROWING = """
{0}(a @ b, d) == a @ {0}(b, d) if axis(d) == -1
{0}(a @ b, d) == {0}(a, d) @ b if axis(d) == -2
{0}(a @ b, d) == {0}(a, d) @ b if axis(d) < -2 and is_flat(b, axis(d))
{0}(a @ b, d) == a @ {0}(b, d) if axis(d) < -2 and is_flat(a, axis(d))
{0}(a * s, d) == {0}(a, d) * s if is_flat(s, axis(d))
{0}(conv(x, w, p), d) == conv({0}(x, d), w, p) if axis(d) < -1 and is_pointwise(w, p)
"""

_SLICES = """
slice(a @ b, c) == slice(a, c) @ slice(b, c) if axis(c) < -2
slice(a + b, c) == slice(a, c) + slice(b, c)
slice(a * b, c) == slice(a, c) * slice(b, c)
slice(normalize(a, n), c) == normalize(slice(a, c), n) if axis(c) < axis(n)
"""

#: For each of reshape, rows_as and batches_as. The first three hold where the two sides have one shape.
_RESHAPING = """
{0}(a, s) == a
{0}(reshape(a, t), s) == a
reshape({0}(a, t), s) == reshape(a, s)
"""

#: A product of matrices does not mind how the dimensions before its own are grouped.
_THROUGH_RESHAPES = """
reshape(a @ w, s) == rows_as(a, s) @ w if rank(w) == 2
rows_as(a @ w, s) == rows_as(a, s) @ w if rank(w) == 2
reshape(a @ b, s) == batches_as(a, s) @ batches_as(b, s)
batches_as(a @ b, s) == batches_as(a, s) @ batches_as(b, s)
reshape(a + f, s) == rows_as(a, s) + f if rank(f) <= 1
reshape(a * f, s) == rows_as(a, s) * f if rank(f) <= 1
"""

_TABLES = (
    _ELEMENTWISE,
    _PRODUCTS,
    _CONVOLUTIONS,
    *map(_NARROWING.format, ("sum", "mean", "slice")),
    _SLICES,
    *(_DISTRIBUTING.format(*each) for each in _ROUNDED),
    *(_SHIFTED_IMAGES.format(*each) for each in _ROUNDED_IMAGES),
    *(f"slice({name}(a), c) == {name}(slice(a, c))\n" for name, op in ELEMENTWISE.items() if len(op.OPERANDS) == 1),
    *map(_RESHAPING.format, ("reshape", "rows_as", "batches_as")),
    _THROUGH_RESHAPES,
)
EQUATIONS = (*dict.fromkeys(one_way("".join(_TABLES))), *both_ways(_PRODUCTS_BOTH_WAYS))
