"""Data-parallel training over MPI. Without a launcher there is one rank, and mpi4py is not needed.

with lg.parallel.connect() as world:
    for xs, ys in batches:                       # the same on every rank
        mine = world.rows(xs.shape[1])
        value, grads = lg.value_and_grad(mean_loss)(p, xs[:, mine], ys[:, mine])
        value, grads = world.average((value, grads), count=ys[:, mine].size)
        p = optimizer.step(p, grads)
"""

import functools
import os
import sys
import time
import traceback
from types import TracebackType
from typing import Any, Self

import numpy as np
import threadpoolctl

from loopgrad import pytree
from loopgrad.runtime import machine
from loopgrad.runtime.extras import MissingExtra, require
from loopgrad.runtime.threads import set_threads

_SIZE_VARIABLES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE")
_RANK_VARIABLES = ("PMIX_RANK", "PMI_RANK", "SLURM_PROCID")
_SPECIAL_STEPS = 0xFFFFFFF0  # Slurm's step numbers from here up are batch scripts and salloc's shells.
_APART = "For tasks that each train a model of their own, set LOOPGRAD_MPI=0"
_PATIENCE = 2.0  # Seconds that a failed rank waits to learn whether all have failed alike.


class World:
    """The ranks of an mpi4py communicator; without one, this process alone.

    All ranks must make the same calls in the same order. As a context manager, it ends the whole job when
    one rank raises, where the others would wait for ever.
    """

    def __init__(self, comm: Any = None) -> None:
        self.rank: int = 0 if comm is None else comm.Get_rank()
        self.size: int = 1 if comm is None else comm.Get_size()
        self._comm = comm
        self._failures = comm.Dup() if self.size > 1 else None

    def rows(self, count: int) -> slice:
        """This rank's share of ``count`` rows. Shares differ by at most one row, and may be empty."""
        each, extra = divmod(count, self.size)
        start = self.rank * each + min(self.rank, extra)
        return slice(start, start + each + (self.rank < extra))

    def sum(self, nest: Any) -> Any:
        """The sum over ranks of a nest of floats, by one all-reduce in the widest of their types."""
        if self.size == 1:
            return nest
        leaves, structure = pytree.flatten(nest)
        arrays = [np.asarray(leaf) for leaf in leaves]
        total = np.concatenate([array.ravel() for array in arrays])
        self._comm.Allreduce(require("mpi4py.MPI", "mpi").IN_PLACE, total)
        parts = np.split(total, np.cumsum([array.size for array in arrays[:-1]], dtype=int))
        sums = [
            (part if like.dtype.kind == "c" else part.real)
            .reshape(like.shape)
            .astype(like.dtype, copy=False)[()]
            for part, like in zip(parts, arrays)
        ]
        return pytree.unflatten(structure, sums)

    def average(self, nest: Any, count: float) -> Any:
        """The mean over all items, from each rank's mean over its own ``count`` real items.

        What a rank with no items passes, even NaN, is left out. Clip after this, not before.
        """
        if self.size == 1:
            return nest
        weighted = pytree.map_leaves(lambda leaf: leaf * float(count) if count else np.zeros_like(leaf), nest)
        dtype = np.result_type(np.float32, *pytree.leaves(weighted))
        sums, total = self.sum((weighted, dtype.type(count)))
        return pytree.map_leaves(lambda leaf: leaf / (float(total.real) or 1.0), sums)

    def broadcast(self, value: Any) -> Any:
        """Rank 0's value."""
        return value if self.size == 1 else self._comm.bcast(value)

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value, on every rank."""
        return [value] if self.size == 1 else self._comm.allgather(value)

    def fail(self, message: str, status: int = 1) -> None:
        """Reports this rank's failure. If all ranks fail it is said once; if not, the job is aborted."""
        together = self._failures is None
        if self._failures is not None:
            arrived, deadline = self._failures.Ibarrier(), time.monotonic() + _PATIENCE
            while not (together := arrived.Test()) and time.monotonic() < deadline:
                time.sleep(0.01)
        if not together:
            what = f"failed. {message}" if message else "stopped."
            print(f"rank {self.rank} of {self.size} {what}", file=sys.stderr, flush=True)
            time.sleep(0.2)  # The launcher drops output that it has not yet passed on.
            self._comm.Abort(status)
        elif self.rank == 0 and message:
            print(message, file=sys.stderr, flush=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: Any, error: BaseException | None, trace: TracebackType | None) -> None:
        if error is not None and self.size > 1 and not (isinstance(error, SystemExit) and not error.code):
            self.fail("".join(traceback.format_exception(error)))
            raise SystemExit(1)


@functools.cache
def connect() -> World:
    """The ranks that ``mpiexec`` or ``srun`` started. Those on one host divide its cores among them."""
    launched = _launched()
    if launched == 1:
        return World()
    try:
        mpi = require("mpi4py.MPI", "mpi")
    except (ImportError, RuntimeError) as error:  # mpi4py raises the second where it finds no MPI library
        if launched is None:  # Any other rank fails here, and that ends the job.
            return World()
        raise MissingExtra(f"several ranks were started, and {error}. {_APART}") from error
    world = World(mpi.COMM_WORLD)
    if world.size < (launched or 1):
        raise ValueError(
            f"{launched} ranks were started but MPI sees {world.size}: use the mpiexec of the MPI library "
            f"that mpi4py loads, or srun --mpi=pmix or --mpi=pmi2. {_APART}"
        )
    _share_cores(world, mpi.Get_processor_name())
    return world


def _launched() -> int | None:
    """The fewest ranks that the launcher can have started, or None if only MPI can tell."""

    def numbers(*names: str) -> list[int]:
        return [int(os.environ[name]) for name in names if os.environ.get(name, "").isdecimal()]

    # Of the tasks of srun --pty, only the first has the terminal and runs what is typed there.
    typed = "SLURM_PTY_PORT" in os.environ and os.isatty(0) and not numbers(*_SIZE_VARIABLES)
    if typed or os.environ.get("LOOPGRAD_MPI") == "0":
        return 1
    sizes = numbers(*_SIZE_VARIABLES) or numbers("SLURM_STEP_NUM_TASKS")
    # A batch script has SLURM_NTASKS too, but runs once.
    if not sizes and any(step < _SPECIAL_STEPS for step in numbers("SLURM_STEP_ID", "SLURM_STEPID")):
        sizes = numbers("SLURM_NTASKS")
    if sizes:
        return max(sizes)
    if rank := max(numbers(*_RANK_VARIABLES), default=0):
        return rank + 1
    return None if numbers("PMIX_RANK", "PMI_RANK") else 1


def _share_cores(world: World, host: str) -> None:
    cores, quota = machine.affinity(), machine.cpu_quota()
    neighbours = [theirs for there, theirs in world.gather((host, cores)) if there == host]
    # A launcher may have bound each rank to cores of its own already.
    threads = len(cores) // sum(bool(theirs & cores) for theirs in neighbours)
    threads = max(1, min(threads, quota // len(neighbours)) if quota else threads)
    threadpoolctl.threadpool_limits(threads)
    if not os.environ.get("LOOPGRAD_THREADS"):
        set_threads(threads)
