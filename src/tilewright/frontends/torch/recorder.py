"""Records the ATen ops that Python runs, on tensors with no values, as an FX graph.

It leaves the model alone: a real tensor gets its stand-in as an op takes it. Composite ops such as ``linear`` stay
whole unless autograd needs their parts.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cache, partial
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, is_fake, unset_fake_temporarily
from torch.fx import Graph, Node, Proxy
from torch.fx.experimental import proxy_tensor
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import _disable_current_modes

from tilewright.errors import UnsupportedError
from tilewright.frontends.torch.python.observer import unobserved
from tilewright.frontends.torch.repeats import Layout, call_key, can_repeat, is_plain
from tilewright.frontends.torch.sequences import RECURRENT, recurrent_results
from tilewright.frontends.torch.sparse.weights import Part, SparseWeight
from tilewright.frontends.torch.table import aten, named
from tilewright.runtime.arrays import as_numpy, dense, is_ordinary
from tilewright.runtime.sparse import is_scipy, is_sparse

#: In a node's metadata: the generator that it draws from, if that is not torch's default.
GENERATOR = "tilewright.generator"
#: The parts of the metadata that an op passes on to those that it becomes.
PLACE = ("nn_module_stack", "stack_trace", "custom", GENERATOR)
#: Every trace is made here, so that a model on a GPU has the same ops as on the CPU.
_CPU = torch.device("cpu")
_ONE_TYPE = frozenset(named("linear matmul mm bmm mv dot addmm addmv baddbmm conv1d conv2d conv3d convolution"))


@cache
def _is_composite(op: Any) -> bool:
    """Whether eager runs it as other ops, and it gives tensors."""
    has_kernel = partial(torch._C._dispatch_has_kernel_for_dispatch_key, op.name())
    if not torch._C._dispatch_has_kernel(op.name()) or not all("Tensor" in str(x.type) for x in op._schema.returns):
        return False
    return bool(has_kernel("CompositeImplicitAutograd") and not has_kernel("CPU"))


def _require_one_type(op: Any, operands: Sequence[Any]) -> None:
    """Eager refuses operands of mixed types here, where fake tensors would promote them."""
    if len(types := sorted({str(x.dtype) for x in operands if isinstance(x, torch.Tensor)})) > 1:
        raise RuntimeError(f"{op} needs operands of one type, not {' and '.join(types)}")


class _ProxyTracer(proxy_tensor.PythonKeyTracer):
    def __init__(self) -> None:
        super().__init__()
        self.root, self.graph, self.tensor_attrs = torch.nn.Module(), Graph(), {}
        self.place: dict[str, Any] = {}

    def create_node(self, kind: str, target: Any, *rest: Any, **keywords: Any) -> Node:
        node = self.graph.create_node(kind, target, *rest, **keywords)
        node.meta.update(self.place)
        return node


class Recorder(proxy_tensor.ProxyTorchDispatchMode):
    def __init__(self, fake_mode: FakeTensorMode, *, lifts: bool = True) -> None:
        """``lifts`` says whether a tensor that is made from Python data becomes a weight, or stays in the graph."""
        self.tracer: _ProxyTracer
        super().__init__(_ProxyTracer(), "symbolic", _allow_fake_constant=True, _error_on_data_dependent_ops=False)
        self.fake_mode, self.graph, self._lifts = fake_mode, self.tracer.graph, lifts
        #: By the id of each real tensor, the tensor and its stand-in; and by the id of a stand-in, the real one.
        self.stand_ins: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self.reals: dict[int, torch.Tensor] = {}
        #: Each placeholder that is no input, with its real tensor.
        self.weights: dict[Node, torch.Tensor] = {}
        #: By the ids of real tensors: how to make a stand-in that is more than a placeholder.
        self.makers: dict[int, Callable[[], torch.Tensor]] = {}
        #: The ids of those whose stand-ins are views of another's.
        self.views: set[int] = set()
        #: Each generator's own object, where an op may be given another for it.
        self._generators: dict[int, Any] = {torch.default_generator._cdata: None}  # type: ignore[attr-defined]
        #: By their ids, the contents of the weights that are made from Python data.
        self.constants: dict[int, Hashable] = {}
        #: What the model has made from Python data, with its copy in the graph.
        self.lifted: list[tuple[torch.Tensor, torch.Tensor]] = []
        #: By their ids: the real sparse tensors, and each of their parts.
        self._sparse: dict[int, SparseWeight] = {}
        self.parts: dict[int, Part] = {}
        self._results: dict[Hashable, Layout] = {}

    @contextmanager
    def recording(self, *, python_kernels: bool = True) -> Iterator[None]:
        """Many of torch's ops take symbolic sizes only in their Python forms."""
        with self.fake_mode, enable_python_dispatcher() if python_kernels else nullcontext(), self:
            yield

    @contextmanager
    def placed(self, place: dict[str, Any]) -> Iterator[None]:
        """``place`` goes into the metadata of each node."""
        before, self.tracer.place = self.tracer.place, place
        try:
            yield
        finally:
            self.tracer.place = before

    def bind(self, value: Any, node: Node, *, is_repeat: bool = False) -> Any:
        """The rest of torch's way is for symbolic sizes that it has not met, and is slow."""
        if is_repeat or (is_plain(value) and not value._has_symbolic_sizes_strides):
            node.meta["val"] = Layout.of(value).tensor(self.fake_mode, value)
            proxy_tensor.set_proxy_slot(value, self.tracer, proxy_tensor._ProxyTensor(Proxy(node, self.tracer), None))
        else:
            proxy_tensor.track_tensor_tree(value, Proxy(node, self.tracer), constant=None, tracer=self.tracer)
        return value

    def node_of(self, x: Any) -> Node:
        node: Node = self.tracer.unwrap_proxy(x).node
        return node

    def forget_after(self, count: int, weights: dict[Node, torch.Tensor]) -> None:
        """Goes back to when it had so many nodes, and those weights."""
        for node in reversed(list(self.graph.nodes)[count:]):
            self.graph.erase_node(node)
        self.weights = weights

    def blank(self, like: torch.Tensor) -> torch.Tensor:
        """A tensor with memory of its own, which is in no graph. One for a weight on ``meta`` is on the CPU too."""
        with torch._C.DisableTorchFunction(), torch.inference_mode(False):
            return Layout(like.shape, like.stride(), 0, like.dtype, _CPU).tensor(self.fake_mode)

    def placeholder(self, x: Any) -> Any:
        return self.bind(x, self.graph.placeholder("x"))

    def weight(self, real: torch.Tensor) -> torch.Tensor:
        if torch.nn.parameter.is_lazy(real):
            raise UnsupportedError("a parameter has no shape yet; call the model once before compiling it")
        if not is_ordinary(type(real)):
            raise UnsupportedError(f"the model uses a {type(real).__name__}, a kind of tensor that changes ops")
        if real.layout != torch.strided or real.is_nested or real.is_quantized:
            raise UnsupportedError(f"the model uses a tensor that is not dense: {real.layout}, of {real.dtype}")
        x: torch.Tensor = self.placeholder(self.blank(real))
        self.weights[self.node_of(x)] = real
        return x

    def _sparse_weight(self, real: Any) -> torch.Tensor:
        if id(real) not in self._sparse:
            with torch._C.DisableTorchFunction(), _disable_current_modes():
                self._sparse[id(real)] = SparseWeight.of(real)
        weight = self._sparse[id(real)]
        self.parts |= {id(each.tensor): each for each in weight.parts}
        return weight.stand_in([self.weight(each.tensor) for each in weight.parts], self)

    def stand_in(self, x: Any) -> Any:
        if not isinstance(x, torch.Tensor):
            if not is_scipy(x):
                return x
        elif is_fake(x) or torch._C._functorch.is_functorch_wrapped_tensor(x):
            return x
        if id(x) not in self.stand_ins:
            make = self._sparse_weight if is_sparse(x) else self.weight
            made = self.makers[id(x)]() if id(x) in self.makers else make(x)
            self.stand_ins[id(x)], self.reals[id(made)] = (x, made), x
        return self.stand_ins[id(x)][1]

    def _lift(self, x: torch.Tensor) -> Any:
        """A single number stays in the graph, where ``item`` can read it."""
        if not self._lifts or (x.numel() <= 1 and x.untyped_storage().resizable()):
            return proxy_tensor.proxy_call(self, aten.lift_fresh.default, True, (x,), {})
        with unset_fake_temporarily():
            values = x.clone()
            self.constants[id(values)] = x.shape, x.dtype, dense(as_numpy(values)).tobytes()
        copy = proxy_tensor.proxy_call(self, aten.clone.default, True, (self.stand_in(values),), {})
        self.lifted.append((x, copy))  # type: ignore[arg-type]
        return copy

    def _is_recorded(self, x: Any) -> bool:
        return not isinstance(x, FakeTensor) or x in self.tracer.tensor_tracker

    def _record(self, op: Any, leaves: list[Any], tree: pytree.TreeSpec) -> Any:
        """A composite's result comes from its parts, since the fake mode's cache forgets that it may be a view."""
        key, name = call_key(op, leaves, tree), op.overloadpacket.__name__.strip("_")
        is_view = op.is_view and not _is_composite(op)
        if (known := self._results.get(key)) and all(map(self._is_recorded, leaves)):
            nodes = [self.node_of(x) if isinstance(x, FakeTensor) else self.tracer.unwrap_proxy(x) for x in leaves]
            nodes = [x.node if isinstance(x, Proxy) else x for x in nodes]
            node = self.tracer.create_node("call_function", op, *tree.unflatten(nodes), name)
            return self.bind(known.tensor(self.fake_mode, leaves[0] if is_view else None), node, is_repeat=True)
        args, kwargs = tree.unflatten(leaves)
        if _is_composite(op):
            operands, keywords = tree.unflatten(list(map(self.tracer.unwrap_proxy, leaves)))
            result = recurrent_results(op, *args, **kwargs) if op in RECURRENT else op.decompose(*args, **kwargs)
            self.bind(result, self.tracer.create_proxy("call_function", op, operands, keywords, name).node)
        else:
            result = proxy_tensor.proxy_call(self, op, True, args, kwargs)
        if key and can_repeat(result, leaves, is_view=is_view):
            self._results[key] = Layout.of(result)
        return result

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.namespace in ("prim", "profiler"):
            return func(*args, **kwargs)
        with unobserved(), torch._C.DisableTorchFunction():
            if func is aten.lift_fresh.default and not isinstance(args[0], FakeTensor):
                return self._lift(args[0])
            leaves, tree = pytree.tree_flatten((tuple(args), kwargs))
            leaves = [_CPU if isinstance(x, torch.device) and x.type == "cuda" else x for x in leaves]
            if func.overloadpacket in _ONE_TYPE:
                _require_one_type(func, leaves)
            drawn: list[Any] = [each for each in leaves if isinstance(each, torch.Generator)]
            drawn = [self._generators.setdefault(each._cdata, each) for each in drawn]
            leaves = [None if isinstance(x, torch.Generator) else self.stand_in(x) for x in leaves]
            with self.placed(self.tracer.place | {GENERATOR: drawn[0]}) if drawn else nullcontext():
                return self._record(func, leaves, tree)
