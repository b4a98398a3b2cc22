"""Cuts a step into stages, so that work outside the recurrence runs on a whole chunk of steps at once.

The *recurrence* is all that both depends on a carry and feeds one. A matrix product outside it is hoisted,
which turns many thin products into one large one::

    for t in chunk:                             a = xs[chunk] @ w              (hoisted)
        h = tanh(xs[t] @ w + h @ u)     ->      for t in chunk:                (stepped)
        ys[t] = h @ v                               hs[t] = h = tanh(a[t] + h @ u)
                                                ys[chunk] = hs @ v             (hoisted, in the next stage)

In a loop with one row, scalar work is hoisted too, since the steps can then fill the vectors' lanes.
"""

from collections.abc import Sequence
from dataclasses import replace

from loopgrad.compiler.codegen.elementwise import cost_of
from loopgrad.compiler.lowering.instructions import (
    Compute,
    Instruction,
    Product,
    Scratch,
    Statement,
    Value,
    View,
)
from loopgrad.graph.rows import reachable

# Scalar work is hoisted only if it is more than so many instructions, which would hide behind the latency of
# the carry, and more than this share of the step.
LEAST_GAIN, LEAST_SHARE = 24, 1 / 4

Edges = dict[Statement, list[Statement]]


def _dependencies(instructions: list[Instruction]) -> Edges:
    """Map each instruction to those that it needs. Through a carry, they include some of the last step."""
    needs: Edges = {}
    for instruction in instructions:
        needs[instruction] = [x for arg in instruction.args for x in arg.base.producers]
        needs[instruction] += instruction.after
        if state := instruction.target.base.version_of:
            needs[instruction] += state.producers
    return needs


def remove_dead_code(instructions: list[Instruction]) -> list[Instruction]:
    """Keep the instructions that write to an operand or to scratch memory, and all that those need."""
    roots: Sequence[Statement] = [x for x in instructions if x.target.base.memory_space is not None]
    live = reachable(roots, _dependencies(instructions))
    return [x for x in instructions if x in live]


def assign_stages(
    instructions: list[Instruction], one_row: bool
) -> tuple[dict[Statement, int], set[Statement]]:
    """Return the number of each instruction's stage, and the set of those that are hoisted.

    A stage runs its hoisted work first, so hoisted work that needs stepped work goes into a later stage.
    """
    needs = _dependencies(instructions)
    users: Edges = {x: [] for x in instructions}
    for instruction, needed in needs.items():
        for x in needed:
            users[x].append(instruction)
    hoisted = _scalar_work_to_hoist(instructions, needs, users) if one_row else set()
    if not hoisted:  # hoist the products that do not depend on their own result
        hoisted = {x for x in instructions if isinstance(x, Product) and x not in reachable(users[x], users)}

    def gap(producer: Statement, user: Statement) -> int:
        return 1 if user in hoisted and producer not in hoisted else 0

    # First put everything as early as it can go.
    stage_of = dict.fromkeys(needs, 0)
    pending = list(reversed(needs))
    while pending:
        producer = pending.pop()
        for user in users[producer]:
            if stage_of[user] < (earliest := stage_of[producer] + gap(producer, user)):
                stage_of[user] = earliest
                pending.append(user)
    # Then move stepped temporaries as late as they can go, so that fewer wait in memory for a whole chunk.
    for x in reversed(instructions):
        if x not in hoisted and x.target.base.memory_space is None:
            stage_of[x] = min(stage_of[user] - gap(x, user) for user in users[x])
    return stage_of, hoisted


def _scalar_work_to_hoist(instructions: list[Instruction], needs: Edges, users: Edges) -> set[Statement]:
    """For a one-row loop: return all that is outside the recurrence, if enough is scalar, or nothing.

    Such a loop has no batch to fill its vectors, but hoisted scalar work can fill them with steps. ``needs``
    and ``users`` are the edges between the instructions, in each direction.
    """
    in_state = (Scratch.STATE, Scratch.VERSION)
    state_writes: Sequence[Statement] = [x for x in instructions if x.target.base.memory_space in in_state]
    recurrence = reachable(state_writes, users) & reachable(state_writes, needs)
    for x in instructions:  # the writes that fill one array stay together
        if x in recurrence:
            recurrence.update(x.target.base.producers)
    outside = [x for x in instructions if x not in recurrence]
    gain = sum(cost_of(x) for x in outside if not x.target.shape)
    return set(outside) if gain > max(LEAST_GAIN, sum(map(cost_of, instructions)) * LEAST_SHARE) else set()


def copy_states_for_other_stages(
    instructions: list[Instruction], stage_of: dict[Statement, int]
) -> list[Instruction]:
    """Insert per-step copies of the carries that another stage reads, and add them to ``stage_of``.

    A carry holds only its current step. By the time a later stage runs, it has moved to the end of the chunk.
    """
    copies: dict[Value, Compute] = {}
    for instruction in instructions:
        for i, arg in enumerate(instruction.args):
            state = arg.base
            if state.memory_space is not Scratch.STATE or not state.producers:
                continue
            own_stage = stage_of[state.producers[0]]
            if stage_of[instruction] == own_stage:
                continue
            if state not in copies:
                whole = View.of(state, (state.size,)).squeezed()
                copy = copies[state] = Compute(replace(whole, base=Value(state.size, state.dtype)), [whole])
                copy.target.base.producers.append(copy)
                stage_of[copy] = own_stage
            instruction.args[i] = replace(arg, base=copies[state].target.base)
    return [*copies.values(), *instructions]
