"""Sums over tiles that keep no tile, however they are differentiated.

The derivative of such a sum is another one, of each tile's own derivative, so every order takes linear
memory. `torch.utils.checkpoint` does that for the first order alone, and not under `torch.func`.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from . import torch_compat
from .primitive import primal_of
from .task import is_custom

Tensors = tuple[Tensor, ...]
TileFunction = Callable[..., Tensors]


def summed(
    function: TileFunction, tiles: Sequence[Any], profiles: Sequence[Any], *tensors: Tensor
) -> Tensors:
    """Σ over tiles of `function(profiles, tile, *tensors)`, which may use no other tensor than these and
    those that users' profiles close over."""
    plain, compiling = partial(function, profiles), torch.compiler.is_compiling()
    transformed = not compiling and torch_compat.is_differentiated()
    if len(tiles) == 1 or not (torch.is_grad_enabled() or transformed):
        return _added_up(plain, tiles, tensors)
    held = [None] if compiling else [_held_tensors(profile, tensors[0]) for profile in profiles]
    if any(each is None for each in held):
        once = partial(checkpoint, plain, use_reentrant=False, preserve_rng_state=False)
        return _added_up(plain if transformed else once, tiles, tensors)

    def explicit(tile: Any, *given: Tensor) -> Tensors:
        stand_ins = iter(given[len(tensors) :])
        opened = [
            _with_stand_ins(profile, [(id(tensor), next(stand_ins)) for tensor in each or ()])
            for profile, each in zip(profiles, held, strict=True)
        ]
        return function(opened, tile, *given[: len(tensors)])

    return _Recomputed.apply(
        explicit, _Opaque(tiles), *tensors, *[tensor for each in held for tensor in each or ()]
    )


def _added_up(function: TileFunction, tiles: Sequence[Any], tensors: Sequence[Tensor]) -> Tensors:
    totals = function(tiles[0], *tensors)
    for tile in tiles[1:]:
        totals = tuple([total + more for total, more in zip(totals, function(tile, *tensors), strict=True)])
    return totals


class _Opaque:
    """Keeps `torch.func` from taking a list apart in search of tensors."""

    def __init__(self, tiles: Sequence[Any]) -> None:
        self.tiles = tiles


def _pullback(function: TileFunction, needs: Sequence[bool], tile: Any, *given: Tensor) -> Tensors:
    """A tile's gradients in the inputs that it `needs`. The upstream gradients follow the inputs."""
    inputs, upstream, nested = list(given[: len(needs)]), given[len(needs) :], torch.is_grad_enabled()
    wanted = [index for index, needed in enumerate(needs) if needed]
    with torch.enable_grad():
        for index in wanted:
            one = inputs[index]
            inputs[index] = (
                one.view_as(one) if nested and one.requires_grad else one.detach().requires_grad_()
            )
        live = [pair for pair in zip(function(tile, *inputs), upstream, strict=True) if pair[0].requires_grad]
        leaves = [inputs[index] for index in wanted]
        if not live:
            return tuple(map(torch.zeros_like, leaves))
        outputs, upstream = zip(*live, strict=True)
        return torch.autograd.grad(outputs, leaves, upstream, create_graph=nested, materialize_grads=True)


class _Recomputed(torch.autograd.Function):
    """Its forward pass runs beneath all of `torch.func`, so plain autograd can serve within a tile."""

    @staticmethod
    def forward(function: TileFunction, tiles: _Opaque, *tensors: Tensor) -> Tensors:
        return tuple(total.clone() for total in _added_up(function, tiles.tiles, tensors))

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Tensors) -> None:
        ctx.function, ctx.tiles, *tensors = inputs
        ctx.outputs = [(total.shape, total.dtype) for total in output]
        ctx.save_for_backward(*tensors)
        ctx.save_for_forward(*tensors)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        saved, needs = torch_compat.unwrap_dead_wrappers(ctx.saved_tensors), ctx.needs_input_grad[2:]
        gradients = iter(
            _Recomputed.apply(partial(_pullback, ctx.function, needs), ctx.tiles, *saved, *upstream)
        )
        return None, None, *[next(gradients) if needed else None for needed in needs]

    @staticmethod
    def jvp(ctx: Any, _function: None, _tiles: None, *tangents: Tensor | None) -> Tensors:  # type: ignore[override]
        """A pullback is linear in its upstream gradient, and its own pullback in that is the pushforward."""
        with torch_compat.forward_mode_on():
            primals = [primal_of(tensor) for tensor in ctx.saved_tensors]
            moved = [tangent is not None and tangent.is_floating_point() for tangent in tangents]
            probes = [
                torch.zeros(shape, dtype=dtype, device=primals[0].device) for shape, dtype in ctx.outputs
            ]
            needs = [False] * len(primals) + [True] * len(probes)
            pushforward = partial(_pullback, partial(_pullback, ctx.function, moved), needs)
            directions = [tangent for tangent, moves in zip(tangents, moved, strict=True) if moves]
            return _Recomputed.apply(pushforward, ctx.tiles, *primals, *probes, *directions)

    @staticmethod
    def vmap(
        info: Any, axes: Sequence[Any], function: TileFunction, tiles: _Opaque, *tensors: Tensor
    ) -> tuple[Tensors, tuple[int, ...]]:
        def one(index: int) -> Tensors:
            pairs = zip(tensors, axes[2:], strict=True)
            return _Recomputed.apply(
                function,
                tiles,
                *[tensor if axis is None else tensor.select(axis, index) for tensor, axis in pairs],
            )

        stacked = tuple(map(torch.stack, zip(*map(one, range(info.batch_size)), strict=True)))
        return stacked, (0,) * len(stacked)


class _Closure(TorchFunctionMode):
    """Notes the tensors that a profile brings along, in order of first use, and swaps in their stand-ins."""

    def __init__(self, t: Tensor, stand_ins: Sequence[tuple[int, Tensor]] | None = None) -> None:
        super().__init__()
        self.made, self.stand_ins = {id(t): t}, stand_ins
        self.held: dict[int, tuple[int, Tensor]] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*self._swapped(args), **{name: self._swapped(x) for name, x in (kwargs or {}).items()})
        for made in result if isinstance(result, list | tuple) else [result]:
            self.made[id(made)] = made
        return result

    def _swapped(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(self._swapped, value))
        if not isinstance(value, Tensor) or id(value) in self.made:
            return value
        place, _ = self.held.setdefault(id(value), (len(self.held), value))
        if self.stand_ins is None:
            return value
        # By a backward pass, `functional_call` has put a module's own parameters back in these places.
        return dict(self.stand_ins).get(id(value), self.stand_ins[place][1])


def _with_stand_ins(profile: Any, stand_ins: Sequence[tuple[int, Tensor]]) -> Any:
    def function(t: Tensor) -> Tensor:
        with _Closure(t, stand_ins):
            return profile.function(t)

    return profile._replace(function=function) if stand_ins else profile


def _held_tensors(profile: Any, like: Tensor) -> list[Tensor] | None:
    """What a profile closes over. None if it uses a tensor unseen, as TorchScript can."""
    if not is_custom(profile):
        return []
    t, probes = torch.ones((1, 1, 1), dtype=torch.float64, device=like.device), []
    for _ in range(2):
        with _Closure(t) as closure:
            profile.function(t)
        probes.append(closure.held)
    held = [tensor for _, tensor in probes[0].values()]
    if list(probes[0]) != list(probes[1]):
        return None
    detached = _with_stand_ins(profile, [(id(tensor), tensor.detach()) for tensor in held])
    return None if getattr(detached.function(t), "requires_grad", False) else held
