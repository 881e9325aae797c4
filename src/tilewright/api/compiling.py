"""The public functions that compile. The compiler is imported only when the code cache cannot serve."""

import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from tilewright.api.assembly import build_program, source_of
from tilewright.api.program import Example, Program
from tilewright.api.shaped_program import ShapedProgram
from tilewright.dtypes import Shape
from tilewright.errors import OptionError, UnknownShapeError, needing
from tilewright.options import Options, tuning_budget
from tilewright.runtime.arrays import is_tensor
from tilewright.runtime.memory import uncollected
from tilewright.runtime.sparse import is_scipy
from tilewright.targets import every_option, options_from

if TYPE_CHECKING:
    from tilewright.api.generation.generator import Generator
    from tilewright.api.training.step import Step
    from tilewright.frontends.imported import Imported


@uncollected()
def compile(
    model: Any,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    target: Any = "cpu",
    dynamic_shapes: Any = None,
    **keywords: Any,
) -> Program:
    """Compiles a model for the shapes and types of its example arguments.

    Args:
        model: A ``torch.nn.Module``, a function of tensors or an ``ExportedProgram``; or MLIR, as a path or as text.
        args: Example positional arguments. An ``ExportedProgram`` and MLIR need none.
        kwargs: Example keyword arguments.
        target: ``"cpu"``, ``"cuda"``, ``"vulkan"``, ``"amdgpu"``, ``"openmp"``, ``"raja"``, ``"verilog"``, ``"n150"``,
            ``"p150"`` or ``"n300"``; or a card's description or ttnn device.
        dynamic_shapes: The sizes that may vary from call to call, as ``torch.export.export`` takes them.
        keywords: The target's options, which docs/options.md and ``tilewright compile --help`` list.
    """
    options = options_from(keywords | {"target": target})
    if dynamic_shapes is not None and (isinstance(model, str | os.PathLike) or hasattr(model, "graph_signature")):
        raise OptionError("dynamic_shapes is for a model that is yet to be traced; MLIR and an export have their own")
    if isinstance(model, str | os.PathLike):
        return _from_mlir(model, options)
    options.check_traced()
    args = (args,) if is_tensor(args) or is_scipy(args) else args
    if not isinstance(args, tuple | list) or not isinstance(kwargs, Mapping | None):
        raise OptionError("give the example as a tuple of positional arguments, then a dict of keyword arguments")
    return _from_torch(model, (tuple(args), dict(kwargs or {})), dynamic_shapes, options)


def _from_mlir(source: str | os.PathLike[str], options: Options) -> Program:
    from tilewright.frontends.mlir.meshes import MeshChoice
    from tilewright.frontends.mlir.program import mlir_importer

    read = mlir_importer(source, options.entry, options.max_iterations, MeshChoice.of(options))

    def build(shapes: Mapping[str, Shape]) -> Program:
        return from_imported(read(shapes), options, from_torch=False)

    try:
        return build({})
    except UnknownShapeError as lack:
        return ShapedProgram(build, lack)


def _from_torch(model: Any, call: Example, dynamic_shapes: Any, options: Options) -> Program:
    try:
        import torch
    except ImportError:
        raise OptionError("a model that is not MLIR needs PyTorch: install the extra [torch]") from None
    from tilewright.api.guarded_program import GuardedProgram
    from tilewright.frontends.torch.convert import convert
    from tilewright.frontends.torch.examples import example_for
    from tilewright.frontends.torch.replay import adopt

    if isinstance(model, torch.jit.ScriptModule | torch.jit.ScriptFunction):
        raise OptionError("cannot compile TorchScript: give the Python module that it was made from")
    build = partial(from_imported, from_torch=True, example=call if tuning_budget(options) and any(call) else None)
    if isinstance(model, torch.export.ExportedProgram):
        return build(convert(adopt(model)), options)
    if not callable(model):
        raise OptionError(f"cannot compile a {type(model).__name__}: give a module, a function, an export or MLIR")
    return GuardedProgram(model, example_for(model, *call, dynamic_shapes), options, build)


def compile_step(
    model: Any,
    loss_fn: Callable[..., Any],
    optimizer: Any,
    example: Sequence[Any],
    *,
    clip_grad_norm: float | None = None,
    clip_grad_value: float | None = None,
    memory_budget: int | str | None = None,
    dynamic_shapes: Any = None,
    target: Any = "cpu",
    **options: Any,
) -> "Step":
    """Compiles an iteration of training: ``loss_fn(model(x), y)``, its gradients and the optimizer's update.

    Args:
        model: A ``torch.nn.Module``.
        loss_fn: Takes the model's result and the target, and gives one float.
        optimizer: A ``torch.optim.SGD``, ``Adam`` or ``AdamW``.
        example: ``(x, y)``. For a model of several arguments, all of those and then the target.
        clip_grad_norm: The gradients together are scaled to at most this 2-norm.
        clip_grad_value: Each of their elements is first kept within this of 0.
        memory_budget: The most memory for activations and gradients: bytes, or text such as ``"200MiB"``.
        dynamic_shapes: As for `compile`, with an entry for each item of the example.
        target: As for `compile`, whose other keywords it takes too.
    """
    with needing("torch", "a step"):
        from tilewright.api.training.compiling import make_step

    chosen = options_from(options | {"target": target})
    limits = clip_grad_norm, clip_grad_value, memory_budget
    return make_step(model, loss_fn, optimizer, example, dynamic_shapes, chosen, *limits)


def compile_generator(model: Any, max_length: int | None = None, *, target: Any = "cpu", **options: Any) -> "Generator":
    """Compiles a Hugging Face causal language model for generating text.

    Args:
        model: A model that has ``generate``.
        max_length: The most tokens in a prompt and its continuation together; by default, the model's context.
        target: As for `compile`, whose other keywords it takes too.
    """
    with needing("hf", "a generator"):
        from tilewright.api.generation.compiling import make_generator

    return make_generator(model, max_length, options_from(options | {"target": target}))


def generate(model: Any, input_ids: Any = None, generation_config: Any = None, **keywords: Any) -> Any:
    """Takes and gives what ``model.generate`` does, and also takes the keywords of `compile`.

    The first call compiles a `Generator`, which is kept until those keywords change.
    """
    try:
        with needing("hf", "a generator"):
            from tilewright.api.generation.keeping import generator_for

        generator = generator_for(
            model, options_from({name: keywords.pop(name) for name in keywords.keys() & every_option()})
        )
    except BaseException:
        if (streamer := keywords.get("streamer")) is not None:  # or whoever reads it would wait for ever
            streamer.end()
        raise
    return generator(input_ids, generation_config, **keywords)


def from_imported(
    imported: "Imported", options: Options, *, from_torch: bool, example: Example | None = None
) -> Program:
    source = source_of(imported, freeze=options.freeze)
    if imported.signature.is_parametric:
        from tilewright.api.dynamic_program import DynamicProgram
        from tilewright.api.variants import Variants

        return DynamicProgram(Variants(source, options, imported.module, imported.again, from_torch), example)
    return build_program(source, options, lambda: imported.module, from_torch=from_torch, example=example)
