"""Makes one function with its derivative rules visible to autograd, `torch.func` and `torch.compile`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.nn import Parameter

from . import plans, torch_compat
from .operands import flat_inputs
from .task import Options, Profile, Task
from .torch_compat import has_dispatch_mode, is_differentiated, is_jit_tracing, is_legacy_batched, keeps_graph

Tensors = Sequence[Any]  # of tensors whose first axis is the batch, or None
# A custom op takes a task as plain settings: the fields of its tuples, and then its others.
_TUPLES: dict[str, Any] = {"profile": Profile, "y_profile": Profile, "options": Options}
_PLAIN = [name for name in Task._fields if name not in _TUPLES]
_SETTINGS = {
    f"{name}_{field}": kind
    for name, owner in _TUPLES.items()
    for field, kind in owner.__annotations__.items()
} | {name: Task.__annotations__[name] for name in _PLAIN}


def settings_of(task: Task) -> tuple[Any, ...]:
    return *task.profile, *task.y_profile, *task.options, *[getattr(task, name) for name in _PLAIN]


def _task_of(settings: Sequence[Any]) -> Task:
    values = iter(settings)
    tuples = {name: owner._make([next(values) for _ in owner._fields]) for name, owner in _TUPLES.items()}
    return Task(**tuples, **dict(zip(_PLAIN, values, strict=True)))


def is_eager(inputs: Tensors, transforms: bool = True) -> bool:
    """Whether nothing but plain autograd is watching: no compiler, tensor subclass or `transforms`."""
    if is_dynamo_compiling() or has_dispatch_mode() or is_jit_tracing():
        return False
    for value in inputs:
        if (kind := type(value)) is Tensor or kind is Parameter:
            if is_legacy_batched(value):
                return False
        elif kind is not tuple and value is not None:
            return False
    return not (inputs[0].is_meta or (transforms and is_differentiated()))


def is_plain_backward() -> bool:
    """Whether the gradient that is formed now will not be differentiated in its turn."""
    return not (torch.is_grad_enabled() or is_differentiated())


def fuses_gradient(task: Task) -> bool:
    """Whether a route's own pass can give the sets' gradients. It knows no slope of a kernel's derivative."""
    return not task.profile.order and is_plain_backward()


def scaled(gradient: Tensor | None, upstream: Tensor) -> Tensor | None:
    """A (batch, rows, features) gradient, times each problem's upstream gradient."""
    return None if gradient is None else gradient * upstream.to(gradient.dtype).reshape(-1, 1, 1)


def _scaled_by_route(task: Task, gradient: Tensor, upstream: Tensor, draws_first: bool = False) -> Tensor:
    """The gradient that the forward pass formed, times each problem's upstream gradient."""
    if not upstream.is_cpu or task.options.backend == "triton":
        factors = upstream if upstream.ndim < 2 else upstream.reshape(-1)
        task = task if task.draws_first == draws_first else task._replace(draws_first=False)
        return plans.run("scale", task, (gradient, factors))[0]
    if not upstream.ndim:
        factor: Any = upstream.item()
        if factor == 1 and not keeps_graph():
            return gradient
    else:
        factor = upstream.view(*upstream.shape, *[1] * (gradient.ndim - upstream.ndim - draws_first))
    # In place, as fresh pages cost more than the product.
    return gradient * factor if keeps_graph() else gradient.mul_(factor)


class Primitive:
    """`compute(task, inputs)` gives `outputs` results, of which only the first has derivatives.

    `shapes` gives their shapes and types. `vjp(task, inputs, extras, upstream, needs)` also gets the other
    outputs, and `jvp(task, inputs, tangents)` does not. Neither sees the first output, so a caller may edit
    that in place. Both get flat inputs, and must be written with primitives and torch ops, so that they have
    derivatives in their turn.

    `fused_vjp(task, inputs, extras, upstream, grad_a, grad_b)` may stand in for `vjp` in a plain backward
    pass to the two sets. It gets the inputs as they were given, which spares a small call the views.
    """

    fused_vjp: Callable[..., Tensors] | None = None

    def __init__(
        self,
        name: str,
        inputs: Any,
        outputs: int,
        compute: Callable[..., Tensors],
        shapes: Callable[..., Tensors],
        vjp: Callable[..., Tensors],
        jvp: Any,
    ) -> None:
        self.inputs, self.outputs, self.compute, self.shapes = inputs, outputs, compute, shapes
        self.vjp, self.jvp = vjp, jvp
        self.op = self._custom_op(name)
        self.apply_eagerly = self._eager_function().apply
        self.transformable = self._transformable_function()

    def __call__(self, task: Task, inputs: Tensors) -> Tensor:
        """The first output."""
        if is_eager(inputs):
            return self.eagerly(task, inputs)
        batch_shape = inputs[0].shape[: task.batch_dims]
        task, inputs = flat_inputs(task, self.inputs(*inputs))
        if not torch.compiler.is_compiling() and is_differentiated():
            result = self.transformable.apply(task, *inputs)[0]
        else:
            result = self._call_op(task, inputs)[0]
        return result if len(batch_shape) == 1 else result.reshape((*batch_shape, *result.shape[1:]))

    def eagerly(self, task: Task, inputs: Tensors) -> Tensor:
        """For a caller that has checked `is_eager`."""
        if task.grad_a or task.grad_b:
            return self.apply_eagerly(task, *inputs)
        if torch.is_grad_enabled():
            for value in inputs:
                if type(value) is not tuple and value is not None and value.requires_grad:
                    return self.apply_eagerly(task, *inputs)
        return self.compute(task, inputs)[0]

    def all_outputs(self, task: Task, inputs: Tensors) -> Tensors:
        """Of flat inputs, without derivatives."""
        return self.compute(task, inputs) if is_eager(inputs, False) else self._call_op(task, inputs)

    def zeros(self, task: Task, inputs: Any) -> Tensor:
        shape, dtype = self.shapes(task, inputs)[0]
        return inputs[0].new_zeros(shape, dtype=dtype)

    def _call_op(self, task: Task, inputs: Tensors) -> Tensors:
        result = self.op(*inputs, *settings_of(task))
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

    def _custom_op(self, name: str) -> Any:
        count = len(self.inputs._fields)

        def flattened(function: Callable[..., Tensors]) -> Callable[..., Any]:
            def call(*arguments: Any) -> Any:
                outputs = function(_task_of(arguments[count:]), self.inputs(*arguments[:count]))
                outputs = [arguments[0].new_empty(0) if output is None else output for output in outputs]
                return outputs[0] if self.outputs == 1 else tuple(outputs)

            return call

        def fake(task: Task, inputs: Any) -> Tensors:
            return [
                like and inputs[0].new_empty(like[0], dtype=like[1]) for like in self.shapes(task, inputs)
            ]

        def setup_context(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
            self._save(
                ctx, _task_of(inputs[count:]), inputs[:count], (output,) if self.outputs == 1 else output
            )

        def backward(ctx: Any, upstream: Tensor | None, *_: Any) -> Tensors:
            gradients = self._gradients(ctx, ctx.saved_tensors, upstream, ctx.needs_input_grad)
            return *gradients, *[None] * len(_SETTINGS)

        parameters = [f"Tensor? {field}" for field in self.inputs._fields]
        parameters += [f"{kind.__name__} {field}_" for field, kind in _SETTINGS.items()]
        schema = f"({', '.join(parameters)}) -> ({', '.join(['Tensor'] * self.outputs)})"
        compute = flattened(lambda task, inputs: self.compute(task, inputs))
        op = torch.library.custom_op(f"fastmmd::{name}", compute, mutates_args=(), schema=schema)
        op.register_fake(flattened(fake))
        op.register_autograd(backward, setup_context=setup_context)
        return op

    def _eager_function(self) -> Any:
        class Eager(torch.autograd.Function):
            """With no dispatcher, `setup_context` or view of the sets: each costs a small loss's time."""

            @staticmethod
            def forward(ctx: Any, task: Task, *inputs: Any) -> Tensor:
                result, *saved = self.compute(task, inputs)
                numbers: list[Any] = []
                for value in inputs:
                    is_tuple = type(value) is tuple
                    numbers.append(value if is_tuple else None)
                    saved.append(None if is_tuple else value)
                ctx.call = task, numbers
                ctx.save_for_backward(*saved)
                return result

            @staticmethod
            def backward(ctx: Any, upstream: Tensor) -> Tensors:  # type: ignore[override]
                (task, numbers), saved, needs = ctx.call, ctx.saved_tensors, ctx.needs_input_grad
                formed = (task.grad_a or task.grad_b) and True not in needs[3:]
                if formed and not torch.is_grad_enabled() and is_eager((upstream,)):
                    grad_a = _scaled_by_route(task, saved[0], upstream) if task.grad_a else None
                    grad_b = (
                        _scaled_by_route(task, saved[1], upstream, task.draws_first) if task.grad_b else None
                    )
                    return (None, grad_a, grad_b) + (None,) * (len(needs) - 3)
                extras, given = saved[: self.outputs - 1], saved[self.outputs - 1 :]
                inputs = [constants or tensor for constants, tensor in zip(numbers, given, strict=True)]
                if (
                    self.fused_vjp
                    and True not in needs[3:]
                    and fuses_gradient(task)
                    and is_eager((upstream,))
                ):
                    gradients = self.fused_vjp(task, inputs, extras, upstream, *needs[1:3])
                    return None, *gradients, *[None] * (len(needs) - 3)
                return None, *self._gradients_in_given_shapes(task, inputs, extras, upstream, needs[1:])

        return Eager

    def _gradients_in_given_shapes(
        self, task: Task, given: Tensors, extras: Tensors, upstream: Tensor, needs: Sequence[bool]
    ) -> Tensors:
        if task.draws_first:
            axis, b, formed_b = task.batch_dims, given[1], extras[1]
            given = [given[0], b.movedim(0, axis), *given[2:]]
            extras = [extras[0], formed_b if formed_b is None else formed_b.movedim(0, axis), *extras[2:]]
            grad_a, grad_b, *others = self._gradients_in_given_shapes(
                task._replace(draws_first=False), given, extras, upstream, needs
            )
            return [grad_a, grad_b if grad_b is None else grad_b.movedim(axis, 0), *others]
        # A fused pass takes numbers as they are. The rules that are written in torch ops need tensors.
        fused = True not in needs[2:] and fuses_gradient(task) and is_eager((upstream,))
        flat_task, inputs = flat_inputs(task, given, keep_numbers=fused)
        upstream = upstream.reshape((len(inputs[0]), *upstream.shape[task.batch_dims :]))
        if task.grad_a or task.grad_b:
            formed = [
                g if g is None else g.reshape(rows.shape) for g, rows in zip(extras, inputs[:2], strict=False)
            ]
            extras = (*formed, *extras[2:])
        gradients = self.vjp(flat_task, self.inputs(*inputs), extras, upstream, self.inputs(*needs))
        return [
            gradient if gradient is None else gradient.reshape(value.shape)
            for gradient, value in zip(gradients, given, strict=False)
        ]

    def _transformable_function(self) -> Any:
        nothing = [None] * (self.outputs - 1)

        class Transformable(torch.autograd.Function):
            @staticmethod
            def forward(task: Task, *inputs: Any) -> Tensors:
                return tuple(self.all_outputs(task, inputs))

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
                    primals = self.inputs(*map(primal_of, ctx.saved_tensors))
                    return self.jvp(ctx.task, primals, self.inputs(*tangents)), *nothing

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


def primal_of(tensor: Tensor | None) -> Any:
    return tensor if tensor is None else forward_ad.unpack_dual(tensor).primal
