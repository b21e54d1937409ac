"""Runs the PTX that Triton compiled on the CPU, with all threads of all blocks side by side.

Unlike the interpreter, it sees the real tile shapes, the barriers and the rounding of tensor cores. It
reports accesses that are out of bounds or misaligned, and races between warps or blocks. It does not run
`ptxas` or `wgmma`, so it serves sm_75 to sm_89.
"""

from .machine import Report, read_parameters, run

__all__ = ["Report", "read_parameters", "run"]
