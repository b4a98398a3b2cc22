"""Cutting a step into stages, by the cycles of its state.

A product that no cycle holds is hoisted: it runs over a whole chunk of steps at once. So does the work on
single numbers of a loop with one row, since the steps can then fill vectors. All else steps through time, in
the stage between what it needs and what needs it.
"""

from dataclasses import replace
from typing import Any

from loopgrad.compiler.codegen.elementwise import cost_of
from loopgrad.compiler.lowering.instructions import Compute, Instruction, Product, Scratch, Value, View
from loopgrad.graph.rows import reachable

LEAST_GAIN = 24  # instructions; fewer hide behind the latency of the state


def _needs(instruction: Instruction) -> list[Instruction]:
    needs = [maker for arg in instruction.args for maker in arg.base.makers]
    state = instruction.target.base.state
    return [*needs, *getattr(instruction, "after", ()), *(state.makers if state else ())]


def live(instructions: list[Instruction]) -> list[Instruction]:
    needs = {i: _needs(i) for i in instructions}
    needed = reachable([i for i in instructions if i.target.base.memory_space is not None], needs)
    return [i for i in instructions if i in needed]


def _hoisted(instructions: list[Instruction], users: dict[Any, list[Any]], one_row: bool) -> set[Instruction]:
    if one_row:
        writes = [i for i in instructions if i.target.base.memory_space in (Scratch.STATE, Scratch.VERSION)]
        needs = {i: _needs(i) for i in instructions}
        held = reachable(writes, users) & reachable(writes, needs)
        for i in instructions:  # what is made in parts is made in one place
            held.update(i.target.base.makers if i in held else ())
        free = {i for i in instructions if i not in held}
        gain = sum(cost_of(i) for i in free if not i.target.shape)
        if gain > max(LEAST_GAIN, sum(map(cost_of, instructions)) / 4):
            return free
    return {i for i in instructions if isinstance(i, Product) and i not in reachable(users[i], users)}


def levels(instructions: list[Instruction], one_row: bool) -> tuple[dict[Instruction, int], set[Instruction]]:
    """The stage of each instruction, and those that are hoisted."""
    users: dict[Any, list[Any]] = {i: [] for i in instructions}
    for instruction in instructions:
        for need in _needs(instruction):
            users[need].append(instruction)
    hoisted = _hoisted(instructions, users, one_row)
    level = dict.fromkeys(instructions, 0)
    pending = instructions[::-1]
    while pending:  # as early as possible
        instruction = pending.pop()
        for user in users[instruction]:
            if level[user] < (least := level[instruction] + (user in hoisted and instruction not in hoisted)):
                level[user] = least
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
