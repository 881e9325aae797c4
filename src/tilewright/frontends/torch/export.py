"""Traces a model with `torch.export`, whatever containers its arguments and results come in."""

import functools
import inspect
import linecache
import logging
import re
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, suppress
from dataclasses import dataclass, field
from io import StringIO
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from tilewright.errors import Error, ExportError, OptionError, UnsupportedError
from tilewright.frontends.torch.assignment import Assignments, left_as_it_was
from tilewright.frontends.torch.dynamic import Parameters, flat_dims, parameters_of, traceable_shapes, without_star
from tilewright.frontends.torch.importer import WRAPPED, is_users_source
from tilewright.frontends.torch.mutation import declare_aliases, needs_functionalization
from tilewright.frontends.torch.table import spec_of_tensor
from tilewright.frontends.torch.traceable import traceable
from tilewright.runtime import memory, structure
from tilewright.runtime.arrays import as_torch, dense, is_torch
from tilewright.runtime.locks import ForkSafeLock
from tilewright.runtime.signature import Input, Signature
from tilewright.runtime.structure import Structure


@dataclass(frozen=True)
class Exported:
    """A graph with no writes, whose user inputs and outputs are the signature's tensors, in order."""

    program: ExportedProgram
    signature: Signature
    #: The module that the program's parameter names start from, if the weights are to be looked up there.
    root: torch.nn.Module | None
    #: The tensor attributes that the model assigns, and whether the graph gives each one's new value.
    assigned: dict[str, bool] = field(default_factory=dict)
    parameters: Parameters = field(default_factory=Parameters)


#: Tracing swaps state that is global to the process, so one thread at a time may do it.
TRACING = ForkSafeLock()


def _closed_over(model: Callable[..., Any]) -> dict[str, torch.nn.Module]:
    """The modules that a plain function names, whose weights and state are then the program's."""
    found: dict[str, Any] = {}
    if isinstance(model, functools.partial):
        given = (model.func, getattr(model.func, "__self__", None), *model.args, *model.keywords.values())
        found = {f"bound{position}": each for position, each in enumerate(given)} | _closed_over(model.func)
    elif inspect.isfunction(model):
        with suppress(ValueError):  # a variable that is not yet set
            variables = inspect.getclosurevars(model)
            found = {**variables.globals, **variables.nonlocals}
    return {name: each for name, each in found.items() if isinstance(each, torch.nn.Module)}


def _stand_in(example: torch.Tensor, shape: list[int]) -> torch.Tensor:
    """A tensor of its own, so that two examples are never one. Its strides decide which ops give views."""
    if torch._debug_has_internal_overlap(example) == 1 or shape != list(example.shape):
        return torch.empty(shape, dtype=example.dtype, device=example.device)
    return torch.empty_strided(example.shape, example.stride(), dtype=example.dtype, device=example.device)


class _Flat(torch.nn.Module):
    """The model as a function from tensors to tensors."""

    def __init__(
        self,
        model: Callable[..., Any],
        parameters: dict[str, Structure],
        positional: int,
        runs: list[tuple[Structure, dict[str, bool]]],
        owner: Any,
    ) -> None:
        """Each run adds to ``runs``. That is no attribute, since export undoes changes to those."""
        super().__init__()
        if isinstance(owner, torch.nn.Module):
            self.add_module(WRAPPED, owner)
        for name, module in _closed_over(model).items():
            if module is not owner:
                self.add_module(f"{name}_" if hasattr(self, name) or name == "call" else name, module)
        # Otherwise export records only the source lines of methods named `forward`.
        torch.fx.proxy._register_stack_trace_anchor(model)

        def call(tensors: Iterator[torch.Tensor]) -> tuple[torch.Tensor, ...]:
            given = [(name, structure.rebuild(each, tensors)) for name, each in parameters.items()]
            assignments = Assignments(self)
            result = model(*(value for _, value in given[:positional]), **dict(given[positional:]))
            found, leaves = structure.flatten(result, "the result")
            if foreign := [path for path, leaf in leaves if not is_torch(leaf)]:
                raise UnsupportedError(f"{foreign[0]} is a NumPy value; a model must compute with torch")
            runs.append((found, assignments.assigned))
            return tuple(assignments.write_back([leaf for _, leaf in leaves]))

        self.call = call

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return self.call(iter(tensors))


def _parameters(model: Callable[..., Any]) -> list[inspect.Parameter]:
    try:
        return [*inspect.signature(model.forward if isinstance(model, torch.nn.Module) else model).parameters.values()]
    except (TypeError, ValueError):  # a function of torch's own has no signature
        return []


def _positional_names(model: Callable[..., Any], count: int) -> list[str]:
    names = [each.name for each in _parameters(model) if each.kind < each.VAR_POSITIONAL]
    return [names[position] if position < len(names) else f"arg{position}" for position in range(count)]


def describe(arguments: dict[str, Any]) -> tuple[dict[str, Structure], tuple[Input, ...], list[torch.Tensor]]:
    parameters, inputs, tensors = {}, [], []
    for name, value in arguments.items():
        parameters[name], leaves = structure.flatten(value, name)
        for path, leaf in leaves:
            try:
                tensors.append(leaf if is_torch(leaf) else as_torch(dense(leaf.__array__()).copy()))
                spec = spec_of_tensor(tensors[-1], fixed=True)
            except (UnsupportedError, TypeError) as reason:
                raise UnsupportedError(f"the argument {path} cannot be compiled: {reason}") from None
            inputs.append(Input(path, spec.shape, spec.dtype.numpy))
    return parameters, tuple(inputs), tensors


@contextmanager
def quiet() -> Iterator[None]:
    """Torch prints the partial graph and pages of advice when an export fails; our error says what matters."""
    level = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(), redirect_stderr(StringIO()):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(level)


def export(
    model: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    dynamic_shapes: Any = None,
    *,
    owner: Any = None,
) -> Exported:
    """``owner`` is the module that a function runs, from which the paths of weights and ops are to start."""
    names = _positional_names(model, len(args))
    if twice := set(names) & set(kwargs):
        raise OptionError(f"the example gives {', '.join(sorted(twice))} both by position and by keyword")
    parameters, inputs, tensors = describe(dict(zip(names, args, strict=True)) | kwargs)
    memory.require(sum(each._spec.bytes for each in inputs), "its arguments")
    runs: list[tuple[Structure, dict[str, bool]]] = []
    flat = _Flat(model, parameters, len(args), runs, owner or getattr(model, "__self__", model))

    for first, each in enumerate(_parameters(model)):
        if each.kind is each.VAR_POSITIONAL:
            dynamic_shapes = without_star(dynamic_shapes, each.name, names, first)
    dims = flat_dims(dynamic_shapes, parameters, tensors)
    examples = tuple(map(_stand_in, tensors, traceable_shapes([each.shape for each in inputs], dims)))
    varying = {"tensors": tuple(dims)} if any(dims) else None
    try:
        with quiet(), traceable(), torch.no_grad(), left_as_it_was(flat):
            program = torch.export.export(flat, examples, dynamic_shapes=varying, strict=False)
            declare_aliases(program.graph_module)
            program = _without_writes(program, torch.is_autocast_enabled("cpu"))
    except Error:
        raise
    except Exception as error:  # torch and the model raise many kinds
        raise explain(error, [each.name for each in inputs]) from error
    results, assigned = runs[-1]
    signature = Signature(parameters, len(args), inputs, results)
    return Exported(program, signature, flat, assigned, parameters_of(program, traced_inputs(program, signature), dims))


def traced_inputs(program: ExportedProgram, signature: Signature) -> dict[str, torch.Tensor]:
    examples = {node.name: node.meta.get("val") for node in program.graph.find_nodes(op="placeholder")}
    tensors = (x for name in program.graph_signature.user_inputs if isinstance(x := examples.get(name), torch.Tensor))
    return dict(zip((each.name for each in signature.inputs), tensors, strict=True))


def adopt(program: ExportedProgram) -> Exported:
    """A program that the user exported."""
    from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind

    try:
        with quiet():
            program = _without_writes(program, False)
    except Exception as error:
        raise explain(error) from error
    examples = {node.name: node.meta.get("val") for node in program.graph.nodes}

    def leaves(specs: list[Any], kind: Any) -> list[Any]:
        used = [spec.arg for spec in specs if spec.kind == kind]
        return [arg.value if isinstance(arg, ConstantArgument) else examples[arg.name] for arg in used]

    graph, call = program.graph_signature, program.call_spec
    args, kwargs = pytree.tree_unflatten(leaves(graph.input_specs, InputKind.USER_INPUT), call.in_spec)
    result = pytree.tree_unflatten(leaves(graph.output_specs, OutputKind.USER_OUTPUT), call.out_spec)
    listed = getattr(program.module_call_graph[0].signature, "forward_arg_names", None) or []
    names = [listed[position] if position < len(listed) else f"arg{position}" for position in range(len(args))]
    parameters, inputs, _ = describe(dict(zip(names, args, strict=True)) | kwargs)
    results, _ = structure.flatten(result, "the result")
    signature = Signature(parameters, len(args), inputs, results)
    return Exported(program, signature, None, {}, parameters_of(program, traced_inputs(program, signature), ()))


def _without_writes(program: ExportedProgram, autocast: bool) -> ExportedProgram:
    return program.run_decompositions({}) if autocast or needs_functionalization(program.graph_module) else program


def explain(error: Exception, inputs: Sequence[str] = (), module: str = "") -> ExportError:
    if "Constraints violated" in str(error) or "ConstraintViolation" in type(error).__name__:
        said = re.sub(r"! For more information.*|\n\nThe error above occurred(.|\n)*", "", str(error)).strip()
        said = re.sub(r"L\['\w+'\](\[0\])?\[(\d+)\]", lambda found: inputs[int(found[2])], said)
        return ExportError(f"the model does not allow these dynamic_shapes: {said}")
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if is_users_source(frame.filename)]
    frames = [frame for frame in frames if (frame.filename, frame.name) != ("<string>", "<lambda>")]  # make_fx's own
    where = f"\n  in {module}" if module else ""
    if frames:
        file, line = frames[-1].filename, frames[-1].lineno or 0
        where += f"\n  at {file}:{line}: {linecache.getline(file, line).strip()}"
    reason = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
    if "DataDependent" in type(error).__name__ or "data-dependent" in str(error):
        reason = "a branch or a shape depends on a tensor's values"
    return ExportError(
        f"the model does not export as one graph: {reason}{where}\n"
        '  hint: torch.compile(model, backend="tilewright") compiles the parts around it and runs the rest eagerly'
    )
