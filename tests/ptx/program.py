"""PTX text as a list of instructions."""

import functools
import re
from typing import NamedTuple


class Instruction(NamedTuple):
    guard: str | None  # a predicate register, perhaps with "!" before it
    name: str
    modifiers: tuple[str, ...]  # the last is the type, where there is one
    operands: tuple[str, ...]
    text: str


class Program(NamedTuple):
    parameters: dict[str, str]  # the type of each
    instructions: list[Instruction]
    labels: dict[str, int]


@functools.cache
def parse(text):
    entry = text.index(".entry")
    opening = text.index("{", entry)
    body = re.sub(r"//.*|\.(loc|pragma)\s.*", "", text[opening + 1 : text.index("// -- End function")])
    instructions, labels = [], {}
    for statement in body.split(";"):
        statement = " ".join(statement.split()).lstrip("{} ")
        while label := re.match(r"([$\w]+): ?", statement):
            labels[label[1]] = len(instructions)
            statement = statement[label.end() :].lstrip("{} ")
        if statement and not statement.startswith("."):
            guard, opcode, rest = re.match(r"(?:@(!?[%\w]+) )?([\w.:]+) ?(.*)", statement).groups()
            name, *modifiers = opcode.split(".")
            operands = [x.replace(" ", "") for x in re.findall(r"\{[^}]*\}|\[[^\]]*\]|[^,\s][^,]*", rest)]
            instructions.append(Instruction(guard, name, tuple(modifiers), tuple(operands), statement))
    return Program(
        {name: kind for kind, name in re.findall(r"\.param (.*) (\w+_param_\d+)", text[entry:opening])},
        instructions,
        labels,
    )
