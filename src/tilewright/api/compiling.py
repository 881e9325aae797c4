"""`compile` and `load`. The compiler is imported only when the code cache cannot serve."""

import os
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from tilewright.api.assembly import assembled, source_of
from tilewright.api.program import Example, Program
from tilewright.errors import FileError, InvalidIRError, OptionError, UnmatchedScheduleError
from tilewright.options import DEFAULT_ITERATIONS, FOR_THE_CPU, OPTION_NAMES, Options, options_from
from tilewright.runtime import saved
from tilewright.runtime.arrays import is_tensor
from tilewright.runtime.files import as_path

if TYPE_CHECKING:
    from xdsl.dialects.builtin import ModuleOp

    from tilewright.api.generation.generator import Generator
    from tilewright.api.training.step import Step
    from tilewright.frontends.imported import Imported
    from tilewright.targets.tenstorrent.memory.interface import Plan, PolicyGraph


def compile(
    model: Any,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    target: Any = "cpu",
    threads: int | None = None,
    entry: str | None = None,
    max_iterations: int = DEFAULT_ITERATIONS,
    device: str | None = None,
    weight_dtype: str | Mapping[str, str] | None = None,
    activation_dtype: str | Mapping[str, str] | None = None,
    math_fidelity: str | Mapping[str, str] | None = None,
    fp32_accumulation: bool | Mapping[str, bool] | None = None,
    hoist: str | Sequence[str] | None = None,
    const_eval: str | bool | None = None,
    policy: "str | Callable[[PolicyGraph], Plan] | None" = None,
    l1_cap: float | None = None,
    layouts: Mapping[str, str] | None = None,
    solver_seconds: float | None = None,
    trace: bool | None = None,
    fuse_kernels: bool | None = None,
    cpu: str | None = None,
    schedule: str | os.PathLike[str] | None = None,
    tune: float | str | bool | None = None,
    dynamic_shapes: Any = None,
    mesh: Sequence[int] | str | int | None = None,
    shard: Any = None,
    freeze: bool | None = None,
) -> Program:
    """Compiles a model for the shapes and types of its example arguments.

    Args:
        model: A ``torch.nn.Module``, a function of tensors or an ``ExportedProgram``; or MLIR, as a path or as text.
        args: Example positional arguments. An ``ExportedProgram`` and MLIR need none.
        kwargs: Example keyword arguments.
        target: ``"cpu"``, ``"n150"``, ``"p150"`` or ``"n300"``; a chip description, its file, or an open ttnn device.
        threads: The threads that one call uses; by default, and at most, the cores that the process may use.
        entry: The function to take from MLIR; by default ``main``, else ``forward``, else the only public one.
        max_iterations: How often a ``while`` loop of an MLIR function may run before the call fails.
        dynamic_shapes: The sizes that may vary from call to call, as ``torch.export.export`` takes them.
        freeze: Takes the weights and the model's Python state as they are now, until ``refresh``, and checks neither at
            a call. By default each call follows any change to them.

    For the CPU:
        weight_dtype: ``"f32"`` (the default), ``"bf16"`` or ``"int8"``, or a dict from globs on module paths to those.
        cpu: ``"native"`` (the default), ``"x86-64"``, ``"avx2"``, ``"avx512"``, ``"neon"``, ``"sve"`` or ``"sve512"``.
        schedule: Edited schedules from ``program.ir("schedule")``, as a path or as text.
        tune: How long to search for faster schedules: seconds, or text such as ``"5m"``. True is a minute. What
            earlier searches found is used unless this is False.

    For a card, where the four precisions take one value, or a dict from globs on module paths to values:
        device: ``"ttnn"`` or ``"sim"``; by default, a card if there is one.
        weight_dtype: ``"bf16"`` (the default), ``"bfp8"``, ``"bfp4"`` or ``"f32"``, for products and convolutions.
        activation_dtype: ``"bf16"`` (the default) or ``"f32"``.
        math_fidelity: ``"hifi4"`` (the default), ``"hifi3"``, ``"hifi2"`` or ``"lofi"``.
        fp32_accumulation: Whether sums run in f32, as they do by default, or in bf16.
        hoist: Names of ops, or globs on module paths, that the host is to run.
        const_eval: Where work on the weights alone runs, once: ``"host"`` (the default), ``"device"`` or ``"off"``.
        policy: What plans L1: ``"auto"`` (the default), ``"dram"``, ``"greedy"``, ``"breadth-first"``, ``"optimal"``,
            or a function from a graph to a `Plan`.
        l1_cap: The most of a core's L1 to use: a share of it up to 1, or a number of bytes.
        layouts: From names of ops, or globs on module paths, to where their results live, such as ``"dram"``, ``"l1"``
            or ``"block_sharded:4x4"``.
        solver_seconds: How long ``"optimal"`` may search; by default 10.
        trace: Whether the program captures each run of device ops once, and replays it. No card has confirmed this.
        fuse_kernels: Whether chains of elementwise ops become generated kernels.
        mesh: The rows and columns of chips; by default the board's, or those that an MLIR file is for.
        shard: How the chips share the model: by ``"batch"``, or by ``"tensor"`` for linear layers and attention heads.
            A pair has one for the rows and one for the columns.
            A dict gives ``"tensor"`` or ``"none"`` for globs on module paths.
    """
    precisions = weight_dtype, activation_dtype, math_fidelity, fp32_accumulation
    options = Options(
        target,
        threads,
        device,
        *precisions,
        hoist,
        const_eval,
        policy,
        l1_cap,
        layouts,
        solver_seconds,
        trace,
        fuse_kernels,
        cpu,
        schedule,
        tune,
        mesh,
        shard,
        freeze,
    )
    if dynamic_shapes is not None and (isinstance(model, str | os.PathLike) or hasattr(model, "graph_signature")):
        raise OptionError("dynamic_shapes is for a model that is yet to be traced; MLIR and an export have their own")
    if isinstance(model, str | os.PathLike):
        from tilewright.frontends.mlir.meshes import MeshChoice
        from tilewright.frontends.mlir.program import import_mlir

        return from_imported(
            import_mlir(model, entry, max_iterations, MeshChoice.of(options)), options, from_torch=False
        )
    if mesh is not None and options.chip is None:
        raise OptionError("mesh is for a card or for MLIR with collectives, and this is a model for the CPU")
    if entry is not None:
        raise OptionError("entry names a function of an MLIR module, and this model is not one")
    args = (args,) if is_tensor(args) else args
    if not isinstance(args, tuple | list) or not isinstance(kwargs, Mapping | None):
        raise OptionError("give the example as a tuple of positional arguments, then a dict of keyword arguments")
    return _from_torch(model, (tuple(args), dict(kwargs or {})), dynamic_shapes, options)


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
    build = partial(from_imported, from_torch=True, example=call if options.tune and any(call) else None)
    if isinstance(model, torch.export.ExportedProgram):
        return build(convert(adopt(model)), options)
    if not callable(model):
        raise OptionError(f"cannot compile a {type(model).__name__}: give a module, a function, an export or MLIR")
    return GuardedProgram(model, example_for(model, *call, dynamic_shapes), options, build)


@contextmanager
def needing(extra: str, what: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise OptionError(f"{what} needs {error.name}: install the extra [{extra}]") from None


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
        dynamic_shapes: As for `compile`, with an entry for each item of the example. Each new shape is compiled.
        target: As for `compile`, whose other keywords it takes too.
    """
    with needing("torch", "a step"):
        from tilewright.api.training.compiling import compiled

    chosen = options_from(options | {"target": target})
    limits = clip_grad_norm, clip_grad_value, memory_budget
    return compiled(model, loss_fn, optimizer, example, dynamic_shapes, chosen, *limits)


def compile_generator(model: Any, max_length: int | None = None, *, target: Any = "cpu", **options: Any) -> "Generator":
    """Compiles a Hugging Face causal language model for generating text.

    Args:
        model: A model that has ``generate``.
        max_length: The most tokens in a prompt and its continuation together; by default, the model's context.
        target: As for `compile`, whose other keywords it takes too.
    """
    with needing("hf", "a generator"):
        from tilewright.api.generation.compiling import compiled

    return compiled(model, max_length, options_from(options | {"target": target}))


def generate(model: Any, input_ids: Any = None, generation_config: Any = None, **keywords: Any) -> Any:
    """Takes and gives what ``model.generate`` does, and also takes the keywords of `compile`.

    The first call compiles a `Generator`, which is kept until those keywords change.
    """
    try:
        with needing("hf", "a generator"):
            from tilewright.api.generation.keeping import kept

        generator = kept(model, options_from({name: keywords.pop(name) for name in OPTION_NAMES if name in keywords}))
    except BaseException:
        if (streamer := keywords.get("streamer")) is not None:  # or whoever reads it would wait for ever
            streamer.end()
        raise
    return generator(input_ids, generation_config, **keywords)


def from_imported(
    imported: "Imported", options: Options, *, from_torch: bool, example: Example | None = None
) -> Program:
    source = source_of(imported, freeze=options.freeze)
    if imported.signature.shapes:
        from tilewright.api.dynamic_program import DynamicProgram, Variants

        return DynamicProgram(Variants(source, options, imported.module, imported.again, from_torch), example)
    return assembled(source, options, lambda: imported.module, from_torch=from_torch, example=example)


def _program(source: saved.Saved, options: Options) -> "Program | Generator":
    def module() -> "ModuleOp":
        from tilewright.ir.text import parse_ttir

        return parse_ttir(source.ttir)

    if not source.signature.shapes:
        return assembled(source, options, module, from_torch=False)
    from tilewright.api.dynamic_program import DynamicProgram, Variants

    if source.generator is None:
        return DynamicProgram(Variants(source, options, module(), None, from_torch=False))
    with needing("hf", "a generator"):
        from tilewright.api.generation.generator import CompiledModel, Generator

    compiled = CompiledModel(source, options, module(), None)
    return Generator(lambda: compiled)


def _from_file(path: str | os.PathLike[str], options: Callable[[dict[str, Any]], Options]) -> "Program | Generator":
    source = saved.load(as_path(path))

    if not set(source.options) <= set(OPTION_NAMES):
        raise FileError(f"{path} is damaged: it has options that this release does not know")
    stored = {name: value for name, value in source.options.items() if name not in FOR_THE_CPU}
    chosen = options(stored)
    try:
        if "schedule" in source.options and chosen.schedule is None and chosen.chip is None:
            try:  # with a line's end, it cannot be taken for a path
                return _program(source, replace(chosen, schedule=f"{source.options['schedule']}\n"))
            except UnmatchedScheduleError:
                warnings.warn(f"the schedules in {path} are for other kernels, so the defaults are used", stacklevel=3)
        return _program(source, chosen)
    except InvalidIRError as error:
        if chosen.schedule is not None:
            raise
        raise FileError(f"{path} is damaged: {error}") from error


def load(path: str | os.PathLike[str], *, threads: int | None = None, device: str | None = None) -> Any:
    """Reads the `Program` or the `Generator` that ``save`` wrote, and compiles it unless the code cache has it."""
    return load_with(path, {"threads": threads, "device": device})


def load_with(path: str | os.PathLike[str], changes: Mapping[str, Any]) -> "Program | Generator":
    """With some options changed: those that are not None."""
    given = {name: value for name, value in changes.items() if value is not None}
    return _from_file(path, lambda stored: Options(**stored | given))


def load_for(path: str | os.PathLike[str], options: Options) -> "Program | Generator":
    """With other options than those that it was saved with."""
    return _from_file(path, lambda _: options)
