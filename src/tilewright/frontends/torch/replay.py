"""Traces a graph that torch has already made: an export, or one of Dynamo's."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind
from torch.fx import GraphModule, Interpreter, Node
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils import _pytree as pytree

from tilewright.errors import UnsupportedError
from tilewright.frontends.torch.examples import Example, Fakes, describe
from tilewright.frontends.torch.recorder import PLACE
from tilewright.frontends.torch.trace import Traced, Tracer
from tilewright.runtime.sparse import is_sparse


class GraphTracer(Tracer):
    """Each op keeps the place of the node that it came from. No Python of the model's runs, so none is observed."""

    def __init__(
        self, example: Example, weights: Mapping[str, Any], run: Callable[[Callable[..., Any], dict[str, Any]], Any]
    ) -> None:
        """``run`` takes what runs a graph on its arguments, and then the example's arguments."""
        super().__init__({"": dict(weights)}, example)
        self._body, self._place = run, dict[str, Any]()

    def place(self) -> dict[str, Any]:
        return self._place

    def _interpret(self, module: GraphModule, *args: Any) -> Any:
        def run_node(node: Node) -> Any:
            self._place = {key: node.meta[key] for key in PLACE if key in node.meta}
            return Interpreter.run_node(interpreter, node)

        interpreter = Interpreter(module)
        interpreter.run_node, interpreter.extra_traceback = run_node, False  # type: ignore[method-assign, assignment]
        return interpreter.run(*args, enable_io_processing=False)

    def call(self, roots: Sequence[Any], arguments: dict[str, Any]) -> Any:
        with self.interception:
            return self._body(self._interpret, arguments)


class _ExportTracer(GraphTracer):
    """It goes on with the export's own symbols."""

    def __init__(self, program: ExportedProgram) -> None:
        values = [node.meta.get("val") for node in program.graph.find_nodes(op="placeholder")]
        given = [
            spec.arg.value if isinstance(spec.arg, ConstantArgument) else value
            for spec, value in zip(program.graph_signature.input_specs, values, strict=True)
            if spec.kind == InputKind.USER_INPUT
        ]
        if any(map(is_sparse, given)):
            raise UnsupportedError("an export cannot take a sparse tensor; compile the model itself")
        args, kwargs = pytree.tree_unflatten(given, program.call_spec.in_spec)
        listed = getattr(program.module_call_graph[0].signature, "forward_arg_names", None) or []
        names = [listed[position] if position < len(listed) else f"arg{position}" for position in range(len(args))]
        self._program, self._given, self._weights = program, given, program.state_dict | program.constants
        example = describe(dict(zip(names, args, strict=True)) | kwargs, len(args))
        super().__init__(replace(example, dims=()), self._weights, self._outputs)

    @contextmanager
    def faked(self) -> Iterator[Fakes]:
        fakes = [x for x in self._given if isinstance(x, FakeTensor)]
        mode = fakes[0].fake_mode if fakes else FakeTensorMode(shape_env=ShapeEnv())
        with mode:
            self._inputs = [torch.empty_strided(x.shape, x.stride(), dtype=x.dtype) for x in fakes]
        allowed, mode.allow_non_fake_inputs = mode.allow_non_fake_inputs, True
        try:
            yield Fakes(mode, self._inputs, self._program.range_constraints)
        finally:
            mode.allow_non_fake_inputs = allowed

    def _outputs(self, interpret: Callable[..., Any], _: dict[str, Any]) -> Any:
        signature, inputs = self._program.graph_signature, iter(self._inputs)
        given = iter([next(inputs) if isinstance(x, FakeTensor) else x for x in self._given])
        values: dict[Any, Any] = {}
        for spec in signature.input_specs:
            is_given = spec.kind == InputKind.USER_INPUT
            values[spec.target or spec.arg.name] = next(given) if is_given else self._weights.get(spec.target)
        pairs = list(zip(signature.output_specs, interpret(self._program.graph_module, *values.values()), strict=True))
        writes = [(values[spec.target], x.clone()) for spec, x in pairs if spec.target in values]
        results = [x for spec, x in pairs if spec.kind == OutputKind.USER_OUTPUT]
        results = pytree.tree_map_only(torch.Tensor, torch.clone, results) if writes else results
        for target, value in writes:
            target.copy_(value)
        return pytree.tree_unflatten(results, self._program.call_spec.out_spec)


def adopt(program: ExportedProgram) -> Traced:
    if any(spec.kind in (InputKind.CUSTOM_OBJ, InputKind.TOKEN) for spec in program.graph_signature.input_specs):
        raise UnsupportedError("the export takes an object that is not a tensor")
    return _ExportTracer(program).trace()
