"""Each named op. The shapes are written out, so that they do not share a mistake with the front end's table."""

from frontends.linalg.functions import Function, is_float, joined, typed

# The shapes of the ins and of the out. A window has strides of 2, 1, 1 and dilations of 1, 2, 1, as many as it needs.
_PRODUCTS = """
dot 5 5 -
matvec 3x5 5 3
vecmat 5 5x3 3
matmul 3x5 5x4 3x4
mmt4d 2x3x4x2 5x3x6x2 2x5x4x6
batch_matvec 2x3x5 2x5 2x3
batch_vecmat 2x5 2x5x3 2x3
batch_matmul 2x3x5 2x5x4 2x3x4
batch_mmt4d 2x2x3x4x2 2x5x3x6x2 2x2x5x4x6
batch_reduce_matmul 2x3x5 2x5x4 3x4
conv_1d 7 3 5
conv_2d 7x6 3x2 5x5
conv_3d 4x7x6 2x3x2 3x5x5
"""
_CONVOLUTIONS = """
conv_1d_nwc_wcf 2x10x3 3x3x5 2x4x5
conv_1d_ncw_fcw 2x3x9 5x3x3 2x5x4
conv_2d_nhwc_hwcf 2x9x7x3 3x2x3x6 2x4x5x6
conv_2d_nhwc_fhwc 2x9x7x3 6x3x2x3 2x4x5x6
conv_2d_nchw_fchw 2x3x9x7 6x3x3x2 2x6x4x5
conv_2d_ngchw_fgchw 1x2x3x9x7 6x2x3x3x2 1x2x6x4x5
conv_2d_ngchw_gfchw 1x2x3x9x7 2x6x3x3x2 1x2x6x4x5
conv_2d_nhwgc_gfhwc 1x9x7x2x3 2x6x3x2x3 1x4x5x2x6
conv_3d_ndhwc_dhwcf 1x9x7x4x3 3x2x2x3x6 1x4x5x3x6
conv_3d_ncdhw_fcdhw 1x3x9x7x4 6x3x3x2x2 1x6x4x5x3
depthwise_conv_1d_nwc_wc 2x9x5 3x5 2x4x5
depthwise_conv_1d_ncw_cw 2x5x9 5x3 2x5x4
depthwise_conv_1d_nwc_wcm 2x9x5 3x5x2 2x4x5x2
depthwise_conv_2d_nhwc_hwc 2x9x7x6 3x2x6 2x4x5x6
depthwise_conv_2d_nchw_chw 2x6x9x7 6x3x2 2x6x4x5
depthwise_conv_2d_nhwc_hwcm 2x9x7x6 3x2x6x2 2x4x5x6x2
depthwise_conv_3d_ndhwc_dhwc 1x9x7x4x6 3x2x2x6 1x4x5x3x6
depthwise_conv_3d_ncdhw_cdhw 1x6x9x7x4 6x3x2x2 1x6x4x5x3
depthwise_conv_3d_ndhwc_dhwcm 1x9x7x4x6 3x2x2x6x2 1x4x5x3x6x2
"""
_POOLS = {
    "nwc 2x9x5 3 2x4x5": "sum max min max_unsigned min_unsigned",
    "ncw 2x5x9 3 2x5x4": "sum max",
    "nhwc 2x9x7x6 3x2 2x4x5x6": "sum max min max_unsigned min_unsigned",
    "nchw 2x6x9x7 3x2 2x6x4x5": "sum max",
    "ndhwc 1x9x7x4x6 3x2x2 1x4x5x3x6": "sum max min",
}
_QUANTIZED = """matmul batch_matmul conv_2d_nhwc_hwcf conv_2d_nhwc_fhwc conv_2d_nchw_fchw conv_2d_ngchw_gfchw
conv_2d_nhwgc_gfhwc conv_3d_ndhwc_dhwcf depthwise_conv_2d_nhwc_hwc depthwise_conv_2d_nhwc_hwcm"""
_UNARY = "exp log abs ceil floor negf reciprocal round sqrt rsqrt square tanh erf"


def _window(rank):
    strides, dilations = joined((2, 1, 1)[:rank]), joined((1, 2, 1)[:rank])
    type = f"tensor<{rank}xi64>"
    return f"{{strides = dense<[{strides}]> : {type}, dilations = dense<[{dilations}]> : {type}}}"


def named(op, shapes, elements, attributes="", *, scalars=(), ulps=0):
    """Halves get values that round, so that the order of their sums shows."""
    f = Function(f"{op} {attributes} {joined(elements)}", ulps)
    types = [f"tensor<{shape}x{element}>".replace("-x", "") for shape, element in zip(shapes, elements, strict=True)]
    *ins, out = (f.argument(type) for type in types)
    if elements[-1] in ("f16", "bf16"):
        f.inputs = [f.random.normal(size=x.shape).astype(x.dtype) for x in f.inputs]
    ins += [f.argument(type) for type in scalars]
    f.results += f.ops(f"linalg.{op} {attributes} ins({typed(ins)}) outs({typed([out])}) -> {out.type}", out.type)
    return f


def _rows():
    yield from ((*line.split(), "") for line in _PRODUCTS.strip().splitlines())
    for line in _CONVOLUTIONS.strip().splitlines():
        yield *line.split(), _window(int(line[line.index("d_n") - 1]))


def products(elements):
    return (named(op, shapes, elements.split(), attributes) for op, *shapes, attributes in _rows())


def quantized(_):
    for op, *shapes, attributes in (row for row in _rows() if row[0] in _QUANTIZED.split()):
        name = f"{op}_q" if "conv" in op else f"quantized_{op}"
        yield named(name, shapes, ("i8", "i8", "i32"), attributes, scalars=("i32", "i32"))


def pools(element):
    for (layout, *shapes), kinds in ((key.split(), kinds) for key, kinds in _POOLS.items()):
        for kind in (each for each in kinds.split() if not ("unsigned" in each and is_float(element))):
            yield named(f"pooling_{layout}_{kind}", shapes, [element] * 3, _window(len(layout) - 2))


def _maps(loops, *results):
    return f"indexing_maps = [{joined(f'affine_map<({joined(loops)}) -> ({joined(each)})>' for each in results)}]"


def variants(_):
    square, floats, unsigned = ["4x4"] * 3, ["f32"] * 3, "{cast = #linalg.type_fn<cast_unsigned>}"
    for maps in (("km", "kn"), ("mk", "nk"), ("k", "kn")):
        yield named("matmul", ["4x4" if len(maps[0]) > 1 else "4", "4x4", "4x4"], floats, _maps("mnk", *maps, "mn"))
    yield named("batch_matmul", ["3x5", "2x4x5", "2x3x4"], floats, _maps("bmnk", "mk", "bnk", "bmn"))
    yield named("batch_reduce_matmul", ["2x5x3", "2x5x4", "3x4"], floats, _maps("bmnk", "bkm", "bkn", "mn"))
    yield named("contract", ["2x3x5x4", "4x2x5x6", "6x3x2"], floats, _maps("bmnkl", "bmkl", "lbkn", "nmb"))
    for elements in ("i8 i8 i32", "i8 i16 f32"):
        yield named("matmul", square, elements.split(), unsigned)
    for elements in ("i1 i1 i1", "i1 i8 i32", "i32 i64 i8", "f16 bf16 f32", "f64 f32 f32", "f32 i8 i32"):
        yield named("matmul", square, elements.split())
    for elements in ("f32 f32", "i8 i32", "f32 i16", "i1 f32"):
        yield named("copy", square[:2], elements.split())
    yield named("copy", square[:2], ("i8", "i32"), unsigned)
    yield named("matmul", ["3x0", "0x4", "3x4"], floats)


def elementwise(_):
    shapes = ["3x5"] * 4
    for name in _UNARY.split():
        yield named(name, shapes[:2], ["f32"] * 2, ulps=4)
    for name in ("add", "sub", "mul", "div", "max", "min", "powf"):
        yield named(name, shapes[:3], ["f32"] * 3, ulps=4 * (name == "powf"))
    for name in ("add", "sub", "mul", "div", "div_unsigned", "max", "min"):
        yield (f := named(name, shapes[:3], ["i16"] * 3))
        f.inputs[1][f.inputs[1] == 0] = 3
    yield from (named(name, shapes[:3], ["i1"] * 3) for name in ("add", "mul"))
    yield named("select", shapes, ["i1", "f32", "f32", "f32"])
    for kind, count in (("square", 2), ("max_unsigned", 3), ("min_signed", 3)):
        elements = ["f32" if count == 2 else "i32"] * count
        yield named("elementwise", shapes[:count], elements, f"kind=#linalg.elementwise_kind<{kind}>")
    attributes = f"kind=#linalg.elementwise_kind<sub> {_maps('ij', 'ji', 'j', 'ij')}"
    yield named("elementwise", ["5x3", "5", "3x5"], ["f32"] * 3, attributes)


FAMILIES = {
    **{f"products-{each.split()[-1]}": (products, each) for each in ("f32 f32 f32", "i8 i8 i32", "f16 f16 f16")},
    **{f"pools-{element}": (pools, element) for element in ("f32", "i8", "bf16")},
    **{family.__name__: (family, None) for family in (quantized, variants, elementwise)},
}
