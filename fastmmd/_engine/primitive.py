"""Makes one function with its derivative rules visible to autograd, `torch.func` and `torch.compile`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from . import torch_compat
from .task import Profile, Task
from .torch_compat import is_differentiated

Tensors = Sequence[Any]  # of tensors whose first axis is the batch, or None
_PLAIN = (Tensor, torch.nn.Parameter)
# A custom op always gets its rates as a tensor, so that one graph serves every bandwidth.
_TASK_FIELDS = [name for name in Task._fields if name not in ("profile", "constants")]
_SETTINGS = Profile.__annotations__ | {name: Task.__annotations__[name] for name in _TASK_FIELDS}


def has_no_values(tensor: Tensor) -> bool:
    return tensor.is_meta


def is_traced(tensors: Tensors) -> bool:
    """Whether a compiler or a tensor subclass must see a primitive as one op."""
    if torch.compiler.is_compiling() or torch_compat.has_dispatch_mode() or torch_compat.is_jit_tracing():
        return True
    for tensor in tensors:
        if tensor is not None and (
            type(tensor) not in _PLAIN or has_no_values(tensor) or torch_compat.is_legacy_batched(tensor)
        ):
            return True
    return False


def is_eager(tensors: Tensors) -> bool:
    """Whether nothing but plain autograd is watching."""
    return not (is_traced(tensors) or is_differentiated())


def is_last_derivative() -> bool:
    return not (torch.is_grad_enabled() or is_differentiated())


def scaled(gradient: Tensor | None, upstream: Tensor) -> Tensor | None:
    """A (batch, rows, features) gradient that the forward pass formed, times what the backward pass
    brings."""
    if gradient is None:
        return None
    if upstream.is_cpu and upstream.numel() == 1 and is_last_derivative() and not is_traced((upstream,)):
        factor = upstream.item()
        if factor == 1 and not torch_compat.keeps_graph():  # This spares a pass over the gradient.
            return gradient
        return gradient * factor
    return gradient * upstream.to(gradient.dtype).reshape(-1, 1, 1)


class Primitive:
    """`compute(task, inputs)` gives a tuple of outputs, of which only the first has derivatives.

    `shapes` gives empty tensors like them. `vjp(task, inputs, extras, upstream, needs)` also gets the other
    outputs, and `jvp(task, inputs, tangents)` does not. Neither sees the first output, so a caller may edit
    that in place. Both must be written with primitives and torch ops, so that they have derivatives in their
    turn.
    """

    def __init__(
        self,
        name: str,
        inputs: Any,
        outputs: int,
        compute: Callable[..., Tensors],
        shapes: Callable[..., Tensors],
        vjp: Callable[..., Tensors],
        jvp: Callable[..., Tensor],
    ) -> None:
        self.inputs, self.outputs, self.compute, self.vjp, self.jvp = inputs, outputs, compute, vjp, jvp
        self.op = self._custom_op(name, shapes)
        self.apply_eagerly = torch_compat.quick_apply(self._eager_function())
        self.transformable = self._transformable_function()

    def __call__(self, task: Task, inputs: Any) -> Tensor:
        """The first output."""
        if not torch.compiler.is_compiling() and is_differentiated():
            return self.transformable.apply(task, *inputs)[0]
        return self._call_op(task, inputs)[0] if is_traced(inputs) else self.eagerly(task, None, *inputs)

    def eagerly(self, task: Task, shape: tuple[int, ...] | None, *inputs: Any) -> Tensor:
        """For a caller that has checked `is_eager`. Giving the result its `shape` here spares autograd a
        view."""
        if torch.is_grad_enabled():
            for tensor in inputs:
                if tensor is not None and tensor.requires_grad:
                    return self.apply_eagerly(task, shape, *inputs)
        result = self.compute(task, self.inputs(*inputs))[0]
        return result if shape is None else result.resize_(shape)

    def all_outputs(self, task: Task, inputs: Any) -> Tensors:
        """Without derivatives."""
        return self._call_op(task, inputs) if is_traced(inputs) else self.compute(task, inputs)

    def _call_op(self, task: Task, inputs: Tensors) -> Tensors:
        result = self.op(*inputs, *task.profile, *[getattr(task, name) for name in _TASK_FIELDS])
        return (result,) if self.outputs == 1 else result

    def _save(self, ctx: Any, task: Task, inputs: Tensors, outputs: Tensors) -> None:
        ctx.task = task
        ctx.save_for_backward(*inputs, *outputs[1:])
        ctx.mark_non_differentiable(*[extra for extra in outputs[1:] if extra is not None])
        ctx.set_materialize_grads(False)

    def _gradients(self, ctx: Any, saved: Tensors, upstream: Tensor | None, needs: Sequence[bool]) -> Tensors:
        count = len(self.inputs._fields)
        if upstream is None:
            return (None,) * count
        return self.vjp(
            ctx.task, self.inputs(*saved[:count]), saved[count:], upstream, self.inputs(*needs[:count])
        )

    def _custom_op(self, name: str, shapes: Callable[..., Tensors]) -> Any:
        count, split = len(self.inputs._fields), len(self.inputs._fields) + len(Profile._fields)

        def unflatten(arguments: Sequence[Any]) -> tuple[Task, Any]:
            settings = dict(zip(_TASK_FIELDS, arguments[split:], strict=True))
            return Task(Profile(*arguments[count:split]), **settings), self.inputs(*arguments[:count])

        def flattened(function: Callable[..., Tensors]) -> Callable[..., Any]:
            def call(*arguments: Any) -> Any:
                outputs = [
                    arguments[0].new_empty(0) if t is None else t for t in function(*unflatten(arguments))
                ]
                return outputs[0] if self.outputs == 1 else tuple(outputs)

            return call

        def setup_context(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
            self._save(ctx, *unflatten(inputs), (output,) if self.outputs == 1 else output)

        def backward(ctx: Any, upstream: Tensor | None, *_: Any) -> Tensors:
            return *self._gradients(ctx, ctx.saved_tensors, upstream, ctx.needs_input_grad), *[None] * len(
                _SETTINGS
            )

        parameters = [f"Tensor? {field}" for field in self.inputs._fields]
        parameters += [f"{kind.__name__} {field}" for field, kind in _SETTINGS.items()]
        schema = f"({', '.join(parameters)}) -> ({', '.join(['Tensor'] * self.outputs)})"
        op = torch.library.custom_op(
            f"fastmmd::{name}", flattened(self.compute), mutates_args=(), schema=schema
        )
        op.register_fake(flattened(shapes))
        op.register_autograd(backward, setup_context=setup_context)
        return op

    def _eager_function(self) -> Any:
        class Eager(torch.autograd.Function):
            """Without the dispatcher or `setup_context`, each of which costs as much as a small loss."""

            @staticmethod
            def forward(ctx: Any, task: Task, shape: tuple[int, ...] | None, *inputs: Any) -> Tensor:
                result, *extras = self.compute(task, self.inputs(*inputs))
                ctx.facts = task, len(inputs), result.shape
                ctx.save_for_backward(*inputs, *extras)
                return result if shape is None else result.resize_(shape)

            @staticmethod
            def backward(ctx: Any, upstream: Tensor) -> Tensors:  # type: ignore[override]
                (task, count, shape), saved = ctx.facts, ctx.saved_tensors
                if task.grad_a or task.grad_b:
                    only_sets = True not in ctx.needs_input_grad[4:]
                    if only_sets and is_last_derivative():  # The forward pass has formed all that is needed.
                        return (
                            None,
                            None,
                            scaled(saved[count], upstream),
                            scaled(saved[count + 1], upstream),
                            *[None] * (count - 2),
                        )
                inputs, needs = self.inputs(*saved[:count]), self.inputs(*ctx.needs_input_grad[2:])
                return (
                    None,
                    None,
                    *self.vjp(task, inputs, saved[count:], upstream.reshape(shape), needs)[:count],
                )

        return Eager

    def _transformable_function(self) -> Any:
        nothing = [None] * (self.outputs - 1)

        class Transformable(torch.autograd.Function):
            @staticmethod
            def forward(task: Task, *inputs: Any) -> Tensors:
                named = self.inputs(*inputs)
                return tuple(self._call_op(task, named) if is_traced(named) else self.compute(task, named))

            @staticmethod
            def setup_context(ctx: Any, inputs: Sequence[Any], output: Tensors) -> None:
                self._save(ctx, inputs[0], inputs[1:], output)
                ctx.save_for_forward(*inputs[1:])

            @staticmethod
            def backward(ctx: Any, upstream: Tensor | None, *_: None) -> Tensors:  # type: ignore[override]
                saved = torch_compat.unwrap_dead_wrappers(ctx.saved_tensors)
                return None, *self._gradients(ctx, saved, upstream, ctx.needs_input_grad[1:])

            @staticmethod
            def jvp(ctx: Any, _: Any, *tangents: Any) -> Tensors:
                with torch_compat.forward_mode_on():
                    primals = [
                        t if t is None else forward_ad.unpack_dual(t).primal for t in ctx.saved_tensors
                    ]
                    return self.jvp(ctx.task, self.inputs(*primals), self.inputs(*tangents)), *nothing

            @staticmethod
            def vmap(info: Any, axes: Sequence[Any], task: Task, *inputs: Any) -> tuple[Tensors, Tensors]:
                def folded(tensor: Tensor | None, axis: int | None) -> Tensor | None:
                    if tensor is None:
                        return None
                    stacked = (
                        tensor.expand(info.batch_size, *tensor.shape)
                        if axis is None
                        else tensor.movedim(axis, 0)
                    )
                    return stacked.flatten(0, 1)

                first = self(task, self.inputs(*map(folded, inputs, axes[1:])))
                return (first.unflatten(0, (info.batch_size, -1)), *nothing), (0, *nothing)

        return Transformable
