"""Reads the machine code of a compiled kernel: its resources, and its loops."""

import re
import subprocess
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import triton


class Loop(NamedTuple):
    instructions: list[str]
    innermost: bool

    def count(self, pattern: str) -> int:  # type: ignore[override]
        return sum(bool(re.search(rf"\b(?:{pattern})\b", line)) for line in self.instructions)

    @property
    def spills(self) -> int:
        return self.count("LDL|STL")


class Code(NamedTuple):
    registers: int
    stack_bytes: int
    shared_bytes: int
    loops: list[Loop]

    def per_pair(self, tiles: Any, mark: str = "MUFU") -> dict[str, float]:
        """The instructions of all threads for one pair of plain data, and those of any tile loop that spill.

        The loops over tiles are the long innermost ones that hold the `mark`. That for plain data is first.
        """
        loops = [loop for loop in self.loops if loop.innermost and loop.count(mark)]
        loops = [
            loop
            for loop in loops
            if 2 * len(loop.instructions) > max(len(other.instructions) for other in loops)
        ]
        pairs_per_thread = tiles.rows * tiles.columns / (32 * tiles.warps)
        return {
            "instructions": len(loops[0].instructions) / pairs_per_thread,
            "spills": sum(loop.spills for loop in loops),
        }


def code_of(compiled: Any) -> Code:
    with tempfile.TemporaryDirectory() as folder:
        (cubin := Path(folder, "kernel.cubin")).write_bytes(compiled.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", "-sass", cubin]
        text = subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL)
    ((registers, stack),) = re.findall(r"REG:(\d+) STACK:(\d+)", text)
    lines = re.findall(r"/\*[0-9a-f]{4,}\*/ +(.*?);", text)
    # Rare paths follow it, and jump back.
    end = max(place for place, line in enumerate(lines) if "EXIT" in line)
    jumps = ((re.search(r"BRA.* 0x(\w+)", line), place) for place, line in enumerate(lines[:end]))
    spans = [(start, stop) for jump, stop in jumps if jump and (start := int(jump[1], 16) // 16) < stop]
    loops = [
        Loop(lines[start : stop + 1], not any(start <= first and last < stop for first, last in spans))
        for start, stop in spans
    ]
    return Code(int(registers), int(stack), compiled.metadata.shared, loops)
