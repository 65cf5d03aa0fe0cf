"""Reads the text of a compiled program: its Pallas kernels, and where a GPU must wait for its host.

The host launches a GPU's loops and branches. It counts off a loop whose trip count the compiler knows. For any other
loop, and for every branch, it waits for the GPU and reads the condition back.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

_COMPUTATION = re.compile(r"^(ENTRY )?%?([\w.-]+) [^\n]*\{\n(.*?)^\}$", re.MULTILINE | re.DOTALL)
_INSTRUCTION = re.compile(r"^ +(?:ROOT )?%?([\w.-]+) = (.*?) ([a-z][a-z-]*)\((.*)$", re.MULTILINE)
_CALLED = re.compile(r"\b(?:body|calls|to_apply|\w+_computations?)=(\{[^}]*\}|[^\s,]+)")
_TRIP_COUNT = re.compile(r'"known_trip_count":\{"n":"(\d+)"')
_TPU_KERNEL = re.compile(r"^\s*(?:ROOT )?%?([a-z_]+?)[.\d]* = .*tpu_custom_call", re.MULTILINE)
_GPU_KERNEL = re.compile(r'custom_call_target="[^"]*triton[^"]*".*\bname = "(\w+)"')


class Instruction(NamedTuple):
    name: str
    shape: str  # Of its result.
    opcode: str
    arguments: str  # The rest of its line: operands, then attributes.
    repeats: int  # The product of the known trip counts of the loops around it.

    @property
    def source(self) -> str:
        """The JAX operations that it lies within."""
        found = re.search(r'op_name="([^"]*)"', self.arguments)
        return found[1] if found else self.name


def instructions(text: str) -> list[Instruction]:
    """All that the program can run. A computation appears once for each instruction that calls it."""
    computations = _COMPUTATION.findall(text)
    bodies = {name: body for _, name, body in computations}

    def walk(computation: str, repeats: int) -> Iterator[Instruction]:
        for name, shape, opcode, arguments in _INSTRUCTION.findall(bodies[computation]):
            yield Instruction(name, shape, opcode, arguments, repeats)
            trips = _TRIP_COUNT.search(arguments)
            for called in re.findall(r"[\w.-]+", " ".join(_CALLED.findall(arguments))):
                yield from walk(called, repeats * int(trips[1]) if trips else repeats)

    (entry,) = (name for is_entry, name, _ in computations if is_entry)
    return list(walk(entry, 1))


def host_loops(program: list[Instruction]) -> list[Instruction]:
    return [x for x in program if x.opcode == "while" and not _TRIP_COUNT.search(x.arguments)]


def host_branches(program: list[Instruction]) -> int:
    """How often branches make the GPU wait in one run, if each loop's trip count is known."""
    return sum(x.repeats for x in program if x.opcode == "conditional")


def pallas_kernels(text: str) -> set[str]:
    return {*_TPU_KERNEL.findall(text), *_GPU_KERNEL.findall(text)}
