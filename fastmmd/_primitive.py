"""Makes one function with its derivative rules visible to autograd, `torch.func` and `torch.compile`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C._functorch import is_legacy_batchedtensor
from torch._functorch.utils import unwrap_dead_wrappers
from torch.autograd import forward_ad

from ._inputs import is_transformed
from .backends.tasks import Profile, Task

Tensors = Sequence[Any]  # of tensors whose first axis is the problems, or None
_PLAIN = (Tensor, torch.nn.Parameter)
_SETTINGS = {**Profile.__annotations__, **Task.__annotations__}
del _SETTINGS["profile"]


def is_differentiated() -> bool:
    """Whether a derivative may be asked of what is computed now, without `requires_grad` showing it."""
    return forward_ad._current_level >= 0 or is_transformed()


def is_traced(tensors: Tensors) -> bool:
    """Whether a compiler or a tensor subclass must see a primitive as one op."""
    if torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack() or torch._C._get_tracing_state():
        return True
    for tensor in tensors:
        if tensor is not None and (
            type(tensor) not in _PLAIN or tensor.is_meta or is_legacy_batchedtensor(tensor)
        ):
            return True
    return False


def primitive(
    compute: Callable[..., Tensors],
    shapes: Callable[..., Tensors],
    vjp: Callable[[Task, Tensors, Tensors, Tensor, Sequence[bool]], Tensors],
    jvp: Callable[[Task, Tensors, Tensor, Tensors], Tensor],
    inputs: int,
    outputs: int,
) -> Callable[..., Tensors]:
    """`compute(task, *tensors)` gives the outputs, of which only the first has derivatives.

    `shapes` gives empty tensors like them. The rules take the task, the tensors and the outputs, and must be
    written with primitives and torch ops, so that they have derivatives in their turn.
    """

    def unflatten(arguments: Sequence[Any]) -> tuple[Any, ...]:
        split = inputs + len(Profile._fields)
        return Task(Profile(*arguments[inputs:split]), *arguments[split:]), *arguments[:inputs]

    def as_op(function: Callable[..., Tensors]) -> Callable[..., Any]:
        def flat(*arguments: Any) -> Any:
            found = [arguments[0].new_empty(0) if t is None else t for t in function(*unflatten(arguments))]
            return found[0] if outputs == 1 else tuple(found)

        return flat

    parameters = [f"Tensor? tensor{index}" for index in range(inputs)]
    parameters += [f"{kind.__name__} {name}" for name, kind in _SETTINGS.items()]
    schema = f"({', '.join(parameters)}) -> ({', '.join(['Tensor'] * outputs)})"
    op = torch.library.custom_op(
        f"fastmmd::{compute.__name__[1:]}", as_op(compute), mutates_args=(), schema=schema
    )
    op.register_fake(as_op(shapes))

    def call_op(task: Task, *tensors: Any) -> Tensors:
        found = op(*tensors, *task.profile, *task[1:])
        return (found,) if outputs == 1 else found

    def save(ctx: Any, arguments: Sequence[Any], output: Tensors) -> None:
        ctx.task = arguments[0]
        ctx.save_for_backward(*arguments[1:], *output)
        ctx.mark_non_differentiable(*[extra for extra in output[1:] if extra is not None])
        ctx.set_materialize_grads(False)

    def gradients(ctx: Any, saved: Tensors, upstream: Tensor | None, needs: Sequence[bool]) -> Tensors:
        return (
            (None,) * inputs
            if upstream is None
            else vjp(ctx.task, saved[:inputs], saved[inputs:], upstream, needs)
        )

    op.register_autograd(
        lambda ctx, upstream, *_: (
            *gradients(ctx, ctx.saved_tensors, upstream, ctx.needs_input_grad[:inputs]),
            *[None] * len(_SETTINGS),
        ),
        setup_context=lambda ctx, inputs, output: save(
            ctx, unflatten(inputs), (output,) if outputs == 1 else output
        ),
    )

    class Eager(torch.autograd.Function):
        """Without the dispatcher or `setup_context`, each of which costs as much as a small loss."""

        @staticmethod
        def forward(ctx: Any, *arguments: Any) -> Tensors:
            save(ctx, arguments, output := compute(*arguments))
            return output

        @staticmethod
        def backward(ctx: Any, upstream: Tensor | None, *_: None) -> Tensors:  # type: ignore[override]
            return None, *gradients(ctx, ctx.saved_tensors, upstream, ctx.needs_input_grad[1:])

    class Transformable(torch.autograd.Function):
        @staticmethod
        def forward(task: Task, *tensors: Any) -> Tensors:
            return call_op(task, *tensors) if is_traced(tensors) else compute(task, *tensors)

        @staticmethod
        def setup_context(ctx: Any, inputs: Sequence[Any], output: Tensors) -> None:
            save(ctx, inputs, output)
            ctx.save_for_forward(*inputs[1:], output[0])

        @staticmethod
        def backward(ctx: Any, upstream: Tensor | None, *_: None) -> Tensors:  # type: ignore[override]
            saved = unwrap_dead_wrappers(ctx.saved_tensors)
            return None, *gradients(ctx, saved, upstream, ctx.needs_input_grad[1:])

        @staticmethod
        def jvp(ctx: Any, _: Any, *tangents: Any) -> Tensors:
            # Torch turns forward mode off in here, so an outer forward derivative would silently be zero.
            with forward_ad._set_fwd_grad_enabled(True):
                saved: list[Any] = [
                    t if t is None else forward_ad.unpack_dual(t).primal for t in ctx.saved_tensors
                ]
                *tensors, result = saved
                return jvp(ctx.task, tensors, result, tangents), *[None] * (outputs - 1)

        @staticmethod
        def vmap(info: Any, axes: Sequence[Any], task: Task, *tensors: Any) -> tuple[Tensors, Tensors]:
            def folded(tensor: Tensor, axis: int | None) -> Tensor:
                stacked = (
                    tensor.expand(info.batch_size, *tensor.shape) if axis is None else tensor.movedim(axis, 0)
                )
                return stacked.flatten(0, 1)

            first = call(
                task,
                *(t if t is None else folded(t, axis) for t, axis in zip(tensors, axes[1:], strict=True)),
            )[0]
            nothing = [None] * (outputs - 1)
            return (first.unflatten(0, (info.batch_size, -1)), *nothing), (0, *nothing)

    apply_eagerly = super(torch.autograd.Function, Eager).apply  # type: ignore[misc]

    def call(task: Task, *tensors: Any) -> Tensors:
        if not torch.compiler.is_compiling() and is_differentiated():
            return Transformable.apply(task, *tensors)
        if is_traced(tensors):
            return call_op(task, *tensors)
        recorded = torch.is_grad_enabled() and torch._C._any_requires_grad(*tensors)
        return apply_eagerly(task, *tensors) if recorded else compute(task, *tensors)

    return call
