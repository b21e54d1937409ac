"""Threads, memory instructions and the instructions of a whole warp."""

import collections
import ctypes
import dataclasses
import math

import numpy as np

from .arithmetic import BITS, DTYPES, compute, to_bits, typed
from .memory import BARRIER, Memory
from .program import parse

UNSET = 0x7FFFDEAD7FFFDEAD  # a NaN in both widths
GAP = 4096  # bytes between two tensors, in which an access is out of bounds


@dataclasses.dataclass
class Report:
    faults: collections.Counter = dataclasses.field(default_factory=collections.Counter)
    instructions: int = 0  # executed, summed over threads
    float64_instructions: int = 0


def run(compiled, grid, parameters, regions, report, ptx=None):
    """Launches a compiled kernel on this process's memory. `parameters` are those that the driver was given,
    and `regions` the (address, bytes) of all that it may touch."""
    with np.errstate(all="ignore"):
        Machine(compiled, grid, parameters, regions, report, ptx or compiled.asm["ptx"]).run()


def read_parameters(compiled, addresses):
    """From the array of their addresses that a launch hands to the driver."""
    kinds = parse(compiled.asm["ptx"]).parameters.values()
    return [
        (ctypes.c_uint64 if "64" in kind else ctypes.c_uint32).from_address(addresses[place]).value
        for place, kind in enumerate(kinds)
    ]


class Machine:
    def __init__(self, compiled, grid, parameters, regions, report, ptx):
        self.program, self.report = parse(ptx), report
        self.threads, blocks = 32 * compiled.metadata.num_warps, math.prod(grid)
        self._lay_out(regions, blocks)
        self.parameters = {
            name: self._moved(value) if value and ".ptr" in kind else value
            for (name, kind), value in zip(self.program.parameters.items(), parameters, strict=True)
        }

        self.shared_stride = compiled.metadata.shared + GAP - compiled.metadata.shared % 16
        self.shared = Memory("shared", blocks * self.shared_stride, report.faults, 0)
        self.shared.valid.reshape(blocks, -1)[:, : compiled.metadata.shared] = True
        self.everyone = self.active = np.arange(blocks * self.threads)
        self.block, thread = np.divmod(self.everyone, self.threads)
        self.accessors = (self.block << 32) + thread // 32
        special = {"tid.x": thread, "laneid": thread % 32, "ctaid.x": self.block % grid[0]}
        special |= {"ctaid.y": self.block // grid[0], "nctaid.x": grid[0], "nctaid.y": blocks // grid[0]}
        self.registers = {
            f"%{name}": np.broadcast_to(value, thread.shape).astype(BITS) for name, value in special.items()
        }

    def _lay_out(self, regions, blocks):
        """With a gap after each region, unless it overlaps the next."""
        merged = []
        for address, size in sorted(regions):
            if merged and address < merged[-1][1]:
                merged[-1][1] = max(merged[-1][1], address + size)
            else:
                merged.append([address, address + size])
        self.regions, end = [], GAP
        for first, stop in merged:
            data = np.ctypeslib.as_array((ctypes.c_uint8 * (stop - first)).from_address(first))
            self.regions.append((first, end + first % 256, data))
            end += len(data) // 256 * 256 + GAP
        self.memory = Memory("global", end, self.report.faults, blocks)
        for _, start, data in self.regions:
            self.memory.bytes[start : start + len(data)] = data
            self.memory.valid[start : start + len(data)] = True

    def _moved(self, pointer):
        (place,) = (
            start + pointer - first for first, start, data in self.regions if 0 <= pointer - first < len(data)
        )
        return place

    def run(self):
        """The threads that are furthest behind go first, so those that branched apart meet again."""
        waiting, place = {}, 0
        while True:
            if place in waiting:
                self.active = np.sort(np.concatenate([self.active, waiting.pop(place)]))
            instruction, arrived = self.program.instructions[place], self.active
            place += 1
            self._count(instruction, len(arrived))
            taken = (
                self.read(instruction.guard) & BITS(1) == 1
                if instruction.guard
                else np.ones(len(arrived), bool)
            )
            self.active = arrived[taken]
            if instruction.name not in ("bra", "ret", "exit"):
                if len(self.active):
                    getattr(self, f"do_{instruction.name}", self.do_arithmetic)(
                        instruction, *instruction.operands
                    )
                self.active = arrived
                continue
            target = self.program.labels[instruction.operands[0]] if instruction.name == "bra" else None
            for destination, threads in ((target, self.active), (place, arrived[~taken])):
                if destination is not None and len(threads):
                    waiting[destination] = np.concatenate([waiting.get(destination, threads[:0]), threads])
            if not waiting:
                break
            place, self.active = min(waiting), arrived[:0]
        for _, start, data in self.regions:
            data[:] = self.memory.bytes[start : start + len(data)]

    def _count(self, instruction, threads):
        if instruction.name not in ("mov", "cvta"):  # `ptxas` removes nearly all of these.
            self.report.instructions += threads
            self.report.float64_instructions += threads * (
                "f64" in instruction.modifiers and instruction.name != "selp"
            )

    # Registers

    def read(self, operand):
        if operand in self.registers:
            register = self.registers[operand]
            return register if len(self.active) == len(register) else register[self.active]
        if operand[0] == "!":
            return self.read(operand[1:]) ^ BITS(1)
        if operand[0] == "%":
            value = UNSET
        elif operand in self.parameters:  # Its address stands for the parameter.
            value = self.parameters[operand]
        elif operand.startswith("global_smem"):
            value = int(operand.removeprefix("global_smem") or 0)
        else:
            value = (
                int(operand[2:], 16)
                if operand[:2].lower() in ("0f", "0d")
                else int(operand.rstrip("U"), 0) % 2**64
            )
        return np.full(len(self.active), value, BITS)

    def write(self, operand, values):
        if len(self.active) == len(self.everyone):
            self.registers[operand] = to_bits(values)
            return
        if operand not in self.registers:
            self.registers[operand] = np.full(len(self.everyone), UNSET, BITS)
        self.registers[operand][self.active] = to_bits(values)

    def do_arithmetic(self, instruction, target, *sources):
        self.write(
            target,
            compute(instruction.name, instruction.modifiers, [self.read(source) for source in sources]),
        )

    def do_mov(self, instruction, target, source):
        targets, sources, kind = _listed(target), _listed(source), instruction.modifiers[-1]
        width = 1 if kind == "pred" else int(kind[1:]) // max(len(targets), len(sources))
        mask = BITS(2**width - 1)
        whole = (
            self.read(sources[0])
            if len(sources) == 1
            else sum((self.read(part) & mask) << BITS(i * width) for i, part in enumerate(sources))
        )
        for index, part in enumerate(targets):
            self.write(part, whole >> BITS(index * width) & mask if len(sources) == 1 else whole)

    do_cvta = do_mov

    # Memory

    def _address(self, operand):
        base, _, offset = operand[1:-1].partition("+")
        return self.read(base).view(np.int64) + int(offset or "0", 0)

    def _locate(self, instruction, operand):
        addresses = self._address(operand)
        if any(modifier.startswith("shared") for modifier in instruction.modifiers):
            return self.shared, (addresses & 0xFFFFFFFF) + self.block[self.active] * self.shared_stride
        return self.memory, addresses

    def do_ld(self, instruction, targets, source):
        kind, targets = instruction.modifiers[-1], _listed(targets)
        if instruction.modifiers[0].startswith("param"):
            self.write(targets[0], typed(self.read(source[1:-1]), kind))
            return
        memory, addresses = self._locate(instruction, source)
        data = memory.read(
            addresses, DTYPES[kind].itemsize * len(targets), self.accessors[self.active], instruction.text
        )
        for target, values in zip(targets, data.view(DTYPES[kind]).T, strict=True):
            self.write(target, values)

    def do_st(self, instruction, target, sources):
        memory, addresses = self._locate(instruction, target)
        values = np.stack(
            [typed(self.read(source), instruction.modifiers[-1]) for source in _listed(sources)], 1
        )
        memory.write(addresses, values.view(np.uint8), self.accessors[self.active], instruction.text)

    def do_atom(self, instruction, result, target, source):
        assert "add" in instruction.modifiers, instruction.text
        memory, addresses = self._locate(instruction, target)
        values = typed(self.read(source), instruction.modifiers[-1])
        blocks = self.block[self.active] if "acq_rel" in instruction.modifiers else None
        self.write(result, memory.add_atomically(addresses, values, blocks, instruction.text))

    def do_cp(self, instruction, *operands):
        """An asynchronous copy happens at once. What lies past the size of its source is zero."""
        if len(operands) < 3:  # committing a group, or waiting for one
            return
        size, accessors = int(operands[2], 0), self.accessors[self.active]
        taken = self.read(operands[3]) != 0 if len(operands) > 3 else np.ones(len(self.active), bool)
        data = np.zeros((len(taken), size), np.uint8)
        data[taken] = self.memory.read(
            self._address(operands[1])[taken], size, accessors[taken], instruction.text
        )
        self.shared.write(self._locate(instruction, operands[0])[1], data, accessors, instruction.text)

    def do_ldmatrix(self, instruction, targets, source):
        addresses = self._locate(instruction, source)[1].reshape(-1, 4, 8)
        accessors = self.accessors[self.active].reshape(-1, 4, 8)
        for index, target in enumerate(_listed(targets)):
            rows = self.shared.read(
                addresses[:, index].ravel(), 16, accessors[:, index].ravel(), instruction.text
            )
            square = rows.view(np.uint16).reshape(-1, 8, 8)
            square = square.transpose(0, 2, 1) if "trans" in instruction.modifiers else square
            self.write(target, np.ascontiguousarray(square).view(np.uint32).ravel())

    def do_bar(self, instruction, *unused):
        if "warp" in instruction.modifiers:
            return
        if len(self.active) != self.threads * len(np.unique(self.block[self.active])):
            self.report.faults[f"only some threads reach {instruction.text}"] += 1
        self.accessors[self.active] += BARRIER

    do_barrier = do_bar

    # Whole warps

    def do_shfl(self, instruction, target, source, step, *unused):
        lanes, step = self.active % 32, (self.read(step) & BITS(31)).astype(np.int64)
        partners = {"bfly": lanes ^ step, "idx": step, "up": np.where(lanes >= step, lanes - step, lanes)}
        places = np.arange(len(lanes)) - lanes + partners[instruction.modifiers[1]]
        self.write(target.partition("|")[0], self.read(source)[places])

    def do_redux(self, instruction, target, source, unused_mask):
        values = typed(self.read(source), instruction.modifiers[-1]).reshape(-1, 32)
        fold = {"min": np.min, "max": np.max, "add": np.sum}[instruction.modifiers[1]]
        self.write(target, np.repeat(fold(values, 1).astype(values.dtype), 32))

    def do_vote(self, instruction, target, source, unused_mask):
        assert "ballot" in instruction.modifiers, instruction.text
        votes = (self.read(source) & BITS(1)).reshape(-1, 32)
        self.write(target, np.repeat((votes << np.arange(32, dtype=BITS)).sum(1), 32))

    def do_mma(self, instruction, targets, left, right, addend):
        """16 × 8 sums, which are rounded toward zero after every half of the depth."""
        halves = instruction.modifiers[-2] == "f16"
        assert ("m16n8k16" if halves else "m16n8k8") in instruction.modifiers, instruction.text

        def fragment(register):
            bits = typed(self.read(register), "b32")
            values = bits.view(np.float16) if halves else (bits & np.uint32(0xFFFFE000)).view(np.float32)
            return values.reshape(-1, 8, 8 if halves else 4).astype(np.float64)

        a, b = [fragment(name) for name in _listed(left)], [fragment(name) for name in _listed(right)]
        c = [typed(self.read(name), "f32") for name in _listed(addend)]
        sums = np.concatenate([np.stack(pair, 1).reshape(-1, 8, 8) for pair in (c[:2], c[2:])], 1).astype(
            np.float64
        )
        for half in (0, 1):
            sums += np.concatenate(a[2 * half : 2 * half + 2], 1) @ b[half].transpose(0, 2, 1)
            sums = (sums.view(np.int64) & -(1 << 29)).view(np.float64)
        for index, target in enumerate(_listed(targets)):
            self.write(
                target,
                sums[:, index // 2 * 8 : index // 2 * 8 + 8, index % 2 :: 2].astype(np.float32).ravel(),
            )


def _listed(operand):
    return operand.strip("{}").split(",")
