"""What a GPU would be asked to do, from plans that are made for it and never run."""

import contextlib
from typing import NamedTuple
from unittest import mock

import torch
import torch._dynamo  # A dispatch mode imports it, which fails while `Tensor` is patched.
from torch.utils._python_dispatch import TorchDispatchMode

from fastmmd._engine import plans, primitive
from fastmmd._engine.operands import Device
from fastmmd._engine.triton import program, tile_shapes


class Work(NamedTuple):
    launches: list  # ours
    torch_ops: list
    workspaces: list  # bytes

    @property
    def names(self):
        return [launch.name for launch in self.launches] + self.torch_ops

    def blocks(self, word):
        return [launch.grid[0] * launch.grid[1] for launch in self.launches if word in launch.name]


class _TorchOps(TorchDispatchMode):
    def __init__(self, names):
        super().__init__()
        self.names = names

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        name = op.overloadpacket.__name__
        if not (op.is_view or "empty" in name or name == "_unsafe_view" or torch.Tag.inplace_view in op.tags):
            self.names.append(name)
        return op(*args, **(kwargs or {}))


def empty(*shape, dtype=torch.float32, requires_grad=False):
    """It has no values, so reading one, which would synchronise on a GPU, raises."""
    return torch.empty(shape, dtype=dtype, device="meta", requires_grad=requires_grad)


def work_of(loss, *inputs, capability=89):
    """For the value, and the gradients of the inputs that ask for one."""
    work = Work([], [], [])

    def note(made, operands, addresses):
        work.launches.extend(made.launches)
        work.workspaces.append(4 * made.workspace_floats)

    with contextlib.ExitStack() as stack:
        stack.enter_context(plans.steered(device=Device("cuda", capability)))
        for owner, name, value in (
            (program.Program, "__call__", note),
            (program, "_compiled", lambda launch: None),
            (program.Program, "_pack", lambda made: None),
            (program, "tile_table", lambda device: tile_shapes.TILES),
            (plans, "_materialised", lambda tensor, strided: tensor if strided else tensor.contiguous()),
            (torch.cuda, "device", lambda device: contextlib.nullcontext()),
            # A mode, or a tensor without values, would make the engine show each primitive as one op.
            (primitive, "has_dispatch_mode", lambda: False),
            (torch.Tensor, "is_meta", False),
        ):
            stack.enter_context(mock.patch.object(owner, name, value))
        with _TorchOps(work.torch_ops):
            value = loss(*inputs)
            if leaves := [tensor for tensor in inputs if tensor.requires_grad]:
                torch.autograd.grad(value, leaves, torch.empty_like(value), allow_unused=True)
    return work
