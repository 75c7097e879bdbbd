"""The private interfaces of torch.compile. Nothing here imports the compiler, which is slow."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch

from pyhookext.imports import after_import

_COMPILER = "torch._dynamo"


# What this torch turned out to lack, of the things that hooks need in compiled code.
missing: list[str] = []


@contextlib.contextmanager
def noting_what_is_missing() -> Iterator[None]:
    try:
        yield
    except (ImportError, AttributeError, KeyError, TypeError) as error:
        missing.append(str(error))


def when_compiler_loads(prepare: Callable[[], None]) -> Callable[[], None]:
    """Call `prepare` now if torch.compile has been imported, or else as soon as it is.

    The result ends the wait.
    """
    return after_import(_COMPILER, prepare)


def without_compiling() -> contextlib.AbstractContextManager[Any]:
    """Compiled models run eagerly inside it."""
    is_loaded = _COMPILER in sys.modules
    return torch.compiler.set_stance("force_eager") if is_loaded else contextlib.nullcontext()


def guard_on_hooks() -> None:
    """Make compiled code notice hooks. By default it assumes that a module without any stays so."""
    config: Any = torch._dynamo.config
    if config.skip_nnmodule_hook_guards:
        # An assignment would hold for this thread only.
        config._config["skip_nnmodule_hook_guards"].default = False
        config.skip_nnmodule_hook_guards = False
        torch._dynamo.reset_code_caches()


def never_compile_alone(function: Callable[..., Any]) -> None:
    """Run `function` and all it calls eagerly, unless it is traced as part of its caller."""
    with noting_what_is_missing():
        frames: Any = torch._C._dynamo.eval_frame
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))


def keep_in_order(op: Any) -> None:
    """Mark an op as having side effects, so that compilers neither drop nor reorder it."""
    from torch._higher_order_ops.effects import _EffectType, _register_effectful_op

    _register_effectful_op(op, _EffectType.ORDERED)


def keep_out_of_cuda_graphs(name: str) -> None:
    """The tag `cudagraph_unsafe` is not enough: inductor misses it on an op with side effects."""
    from torch._inductor import config

    entry = config._config.get("custom_should_partition_ops")  # type: ignore[attr-defined]
    if entry is not None:
        # The default serves the other threads.
        entry.default = sorted({*entry.default, name})
        config.custom_should_partition_ops = sorted({*config.custom_should_partition_ops, name})


def is_compiled_node(node: Any) -> bool:
    """Whether this autograd node stands for a whole compiled graph."""
    return type(node).__name__ == "CompiledFunctionBackward"


def is_compiled(module: torch.nn.Module) -> bool:
    """By `torch.compile(module)` or by `module.compile()`."""
    return "_orig_mod" in module._modules or vars(module).get("_compiled_call_impl") is not None
