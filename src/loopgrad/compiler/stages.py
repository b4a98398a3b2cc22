"""Cutting a step into stages, by the cycles of its state.

A product that no cycle holds runs over a whole chunk of steps at once. All else steps through time, in the
stage between the products that it needs and those that need it.
"""

from dataclasses import replace
from typing import Any

from loopgrad.compiler.instructions import Compute, Instruction, Product, Scratch, Value, View, Write
from loopgrad.graph.rows import reachable


def _needs(instruction: Instruction) -> list[Instruction]:
    needs = [maker for arg in instruction.args for maker in arg.base.makers]
    return [*needs, instruction.after] if isinstance(instruction, Write) and instruction.after else needs


def live(instructions: list[Instruction]) -> list[Instruction]:
    needs = {i: _needs(i) for i in instructions}
    needed = reachable([i for i in instructions if i.target.base.memory_space is not None], needs)
    return [i for i in instructions if i in needed]


def levels(instructions: list[Instruction]) -> tuple[dict[Instruction, int], set[Instruction]]:
    """The stage of each instruction, and the products that no cycle holds."""
    users: dict[Any, list[Any]] = {i: [] for i in instructions}
    for instruction in instructions:
        for need in _needs(instruction):
            users[need].append(instruction)
    hoisted: set[Instruction] = {
        i for i in instructions if isinstance(i, Product) and i not in reachable(users[i], users)
    }
    level = dict.fromkeys(instructions, 0)
    pending = instructions[::-1]
    while pending:  # as early as possible
        instruction = pending.pop()
        for user in users[instruction]:
            if level[user] < level[instruction] + (user in hoisted):
                level[user] = level[instruction] + (user in hoisted)
                pending.append(user)
    for instruction in reversed(instructions):  # then as late as possible, so that less waits in memory
        if instruction not in hoisted and instruction.target.base.memory_space is None:
            level[instruction] = min(level[user] - (user in hoisted) for user in users[instruction])
    return level, hoisted


def copy_states(instructions: list[Instruction], level: dict[Instruction, int]) -> list[Instruction]:
    """A state holds only its current step, so later stages read a copy."""
    copies: dict[Value, Value] = {}
    first: list[Instruction] = []
    for instruction in instructions:
        for i, arg in enumerate(instruction.args):
            state = arg.base
            if (
                state.memory_space is Scratch.STATE
                and state.makers
                and level[instruction] != level[state.makers[0]]
            ):
                if state not in copies:
                    copies[state] = Value(state.size, state.dtype)
                    whole = View.of(state, (state.size,)).squeezed()
                    first.append(copy := Compute(replace(whole, base=copies[state]), [whole]))
                    copies[state].makers.append(copy)
                    level[copy] = level[state.makers[0]]
                instruction.args[i] = replace(arg, base=copies[state])
    return first + instructions
