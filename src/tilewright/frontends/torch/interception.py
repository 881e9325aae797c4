"""Stands between a model's Python and torch's functions while it is traced."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from types import FunctionType, MethodType
from typing import Any

import torch
from torch._export.non_strict_utils import _NonStrictTorchFunctionHandler
from torch.amp.autocast_mode import _enter_autocast, _exit_autocast
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from tilewright.errors import UnsupportedError
from tilewright.frontends.torch.layouts import Use
from tilewright.frontends.torch.places import line_of
from tilewright.frontends.torch.python.observer import unobserved
from tilewright.frontends.torch.python.refusals import refusal
from tilewright.frontends.torch.recorder import Recorder
from tilewright.frontends.torch.sequences import RECURRENT_FUNCTIONS, layer_by_layer
from tilewright.frontends.torch.sparse import functions
from tilewright.frontends.torch.sparse.scipy_arrays import METHODS, TracedArray, as_model_sees, call_method
from tilewright.frontends.torch.sparse.stand_ins import format_in
from tilewright.frontends.torch.table import aten
from tilewright.frontends.torch.traceable import arguments_for
from tilewright.runtime.arrays import is_on_gpu

_PROPERTIES = vars(torch._C.TensorBase)
GET_DATA, SET_DATA = _PROPERTIES["data"].__get__, _PROPERTIES["data"].__set__
#: Of a real tensor, these are not its stand-in's.
_OWN = {_PROPERTIES[name].__get__ for name in ("grad", "requires_grad", "is_leaf", "grad_fn")}
#: Their effect must outlast the guards around an op.
_SWITCHES = {_enter_autocast, _exit_autocast}
_NEEDS_VALUES = {torch.Tensor.numpy, torch.Tensor.__array__, torch.Tensor.data_ptr, torch.Tensor.__dlpack__}
_SETS_GRADIENT = {_PROPERTIES["grad"].__set__, _PROPERTIES["_grad"].__set__}
_DROPOUTS = {torch.nn.functional.dropout, torch.dropout, aten.dropout, aten.dropout.default}
_READS_LAYOUT = {torch.Tensor.is_contiguous, torch.Tensor.stride, torch.Tensor.storage_offset, torch.Tensor.dim_order}
_READS_LAYOUT |= {torch.as_strided, torch.as_strided_scatter, torch.Tensor.as_strided, torch.Tensor.as_strided_scatter}


def _calls_back(func: Any, leaves: Sequence[Any]) -> bool:
    """Whether it may run the model's own Python."""
    is_foreign = isinstance(func, FunctionType) and not func.__module__.startswith("torch") and func is not call_method
    is_backward = func in (torch.autograd.grad, torch.autograd.backward, torch.Tensor.backward)
    return is_foreign or is_backward or any(isinstance(x, FunctionType | MethodType | torch.nn.Module) for x in leaves)


class Interception(TorchFunctionMode):
    def __init__(self, recorder: Recorder, place: Callable[[], dict[str, Any]]) -> None:
        """``place`` gives what each op is to record of where it came from."""
        super().__init__()
        self._recorder, self._place = recorder, place
        #: Export's forms of what has no op, such as a slice by a symbolic size.
        self._rewrite: Callable[..., Any] = _NonStrictTorchFunctionHandler()._override
        self.last_place: dict[str, Any] = {}
        #: By a tensor's id: the tensor, and what its ``data`` has been set to.
        self.repointed: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self.reads_layout, self.uses = False, list[Use]()
        #: The ids of the call's tensors.
        self.arguments: set[int] = set()
        #: Whether any tensor met so far is, though its stand-in is on the CPU.
        self.is_on_gpu = False
        #: One that eager would not have raised, and so that the model must not go on from.
        self.failure: Exception | None = None

    def current(self, x: Any) -> Any:
        """What stands for it in the graph."""
        if type(x) is TracedArray:
            return x.stand_in
        return self.repointed[id(x)][1] if id(x) in self.repointed else self._recorder.stand_in(x)

    def _call(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if func == GET_DATA:
            return args[0].detach()
        if func in _DROPOUTS and args and not all([*args[1:], *kwargs.values()][:2]):
            return args[0]  # as in eager; torch's traced form gives a copy
        if self.is_on_gpu and func is torch.Tensor.cpu:
            return args[0].clone()
        if self.is_on_gpu and any(map(torch.is_autocast_enabled, ("cpu", "cuda"))):
            raise UnsupportedError(
                "autocast for a GPU cannot be traced\n  hint: convert the model, as with .bfloat16()"
            )
        self.reads_layout |= func in _READS_LAYOUT
        func, args, kwargs = self._rewrite(func, *arguments_for(func, args, kwargs))
        result = layer_by_layer(func, *args, **kwargs) if func in RECURRENT_FUNCTIONS else func(*args, **kwargs)
        if args and isinstance(args[0], torch.Tensor) and isinstance(result, torch.Tensor):
            self.uses.append(Use(func, tuple(args), kwargs, result))
        return result

    def _call_sparse(self, func: Any, leaves: Sequence[Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        try:
            if func is not call_method:
                return as_model_sees(functions.call(func, args, kwargs, leaves))
            functions.refuse_gradients(args[0], leaves)
            return as_model_sees(METHODS[args[0]](*args[1:], **kwargs))
        except UnsupportedError as reason:
            self.failure = UnsupportedError(f"{reason}{line_of(self.last_place)}")
            raise self.failure from None

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        with unobserved():
            if func == _PROPERTIES["grad"].__get__ and id(args[0]) in self.arguments:
                raise refusal("reads an argument's grad")
            if func in _OWN or func in _SWITCHES or func is aten.lift_fresh.default:
                return func(*args, **kwargs or {})
            if func in _SETS_GRADIENT and id(self._recorder.stand_in(args[0])) in self._recorder.reals:
                raise refusal("sets a weight's grad")
            self.last_place = self._place()
            given, tree = pytree.tree_flatten((args, kwargs or {}))
            with self._recorder.placed(self.last_place):
                leaves = list(map(self.current, given))
            self.is_on_gpu |= any(is_on_gpu(x) for x, traced in zip(given, leaves, strict=True) if x is not traced)
            calls_back = _calls_back(func, given)
        whole = nullcontext() if torch.is_grad_enabled() or calls_back else torch._C._AutoDispatchBelowAutograd()
        with nullcontext() if calls_back else unobserved(), self._recorder.placed(self.last_place), whole:
            if func in functions.MAKERS or any(map(format_in, leaves)):
                return self._call_sparse(func, leaves, *tree.unflatten(leaves))
            if func == SET_DATA:
                self.repointed[id(args[0])] = args[0], leaves[1].detach()
                return None
            try:
                result = self._call(func, *tree.unflatten(leaves))
            except Exception as error:
                if func in _NEEDS_VALUES or "DataDependent" in type(error).__name__:
                    self.failure = error
                raise
            # An op that gives its own argument must give the object that the model passed.
            return next((ours for ours, x in zip(given, leaves, strict=True) if x is result), result)
