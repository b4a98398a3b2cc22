"""Data-parallel training over MPI: each process computes the gradient of some rows of every batch.

A *rank* is one of the processes that a launcher such as ``mpiexec`` or ``srun`` started. ``connect`` finds
them, and the ``World`` that it returns divides batches and averages gradients. Without a launcher there is
one rank and mpi4py is not needed, so the same script runs either way.
"""

import functools
import os
import sys
import time
import traceback
from types import TracebackType
from typing import Any, Self, TypeVar, cast

import numpy as np
import threadpoolctl

from loopgrad import pytree
from loopgrad.pytree import PyTree
from loopgrad.runtime import machine
from loopgrad.runtime.extras import MissingExtra, require
from loopgrad.runtime.threads import set_threads

__all__ = ["World", "connect"]

T = TypeVar("T")

# The environment variables in which MPICH, Open MPI, MVAPICH and Slurm give the job's size and this rank.
_SIZE_VARIABLES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE")
_RANK_VARIABLES = ("PMIX_RANK", "PMI_RANK", "SLURM_PROCID")
_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # Slurm's step numbers from here up are batch scripts and salloc's shells.
_OPT_OUT_ADVICE = "For tasks that each train a model of their own, set LOOPGRAD_MPI=0"
_FAILURE_WAIT_SECONDS = 2.0  # How long a failed rank waits to learn whether all the others have failed too.


class World:
    """The ranks of an MPI job, with the collective operations that data-parallel training needs.

    All ranks must make the same calls in the same order. Use it as a context manager: then an exception on
    one rank ends the whole job, where otherwise the other ranks would wait for it for ever.

    Args:
        comm: Any mpi4py communicator. With None, the world is this process alone.

    Attributes:
        rank: This process's number, from 0.
        size: The number of ranks.

    Examples:
        >>> with lg.parallel.World() as world:
        ...     print(world.rank, world.size)
        0 1
    """

    def __init__(self, comm: Any = None) -> None:
        self.rank: int = 0 if comm is None else comm.Get_rank()
        self.size: int = 1 if comm is None else comm.Get_size()
        self._comm = comm
        # Failures meet on a communicator of their own, since other ranks may be in a collective on the first.
        self._failure_comm = comm.Dup() if self.size > 1 else None

    def rows(self, count: int) -> slice:
        """Selects this rank's share of a batch.

        Args:
            count: The number of rows in the whole batch.

        Returns:
            A slice of the rows. The ranks' shares differ by at most one row, and may be empty.

        Examples:
            >>> lg.parallel.World().rows(8)
            slice(0, 8, None)
        """
        per_rank, left_over = divmod(count, self.size)
        start = self.rank * per_rank + min(self.rank, left_over)
        length = per_rank + 1 if self.rank < left_over else per_rank
        return slice(start, start + length)

    def sum(self, nest: PyTree) -> PyTree:
        """Sums a pytree over the ranks, with a single all-reduce in the widest of its leaves' types.

        Args:
            nest: A pytree of floating-point or complex values, with the same shapes on every rank.

        Returns:
            The pytree of sums, on every rank. Each leaf keeps its shape and type.

        Examples:
            >>> lg.parallel.World().sum({"loss": 1.5})
            {'loss': 1.5}
        """
        if self.size == 1:
            return nest
        leaves, structure = pytree.flatten(nest)
        arrays = [np.asarray(leaf) for leaf in leaves]
        buffer = np.concatenate([array.ravel() for array in arrays])
        self._comm.Allreduce(require("mpi4py.MPI", "mpi").IN_PLACE, buffer)
        boundaries = np.cumsum([array.size for array in arrays[:-1]], dtype=int)
        sums = []
        for piece, array in zip(np.split(buffer, boundaries), arrays):
            if array.dtype.kind != "c":
                piece = piece.real  # One complex leaf makes the whole buffer complex.
            total = piece.reshape(array.shape).astype(array.dtype, copy=False)
            sums.append(total[()])  # This turns a 0-d array into a scalar.
        return pytree.unflatten(structure, sums)

    def average(self, nest: PyTree, count: float) -> PyTree:
        """Combines the ranks' means, such as losses and gradients, into the mean over the whole batch.

        Clip gradients after this call, not before it.

        Args:
            nest: A pytree of this rank's means over its own items.
            count: The number of real items behind those means, which is their weight. With 0, this rank's
                values are left out, even if they are NaN.

        Returns:
            The pytree of weighted means, on every rank.

        Examples:
            >>> lg.parallel.World().average({"loss": 1.5}, count=8)
            {'loss': 1.5}
        """
        if self.size == 1:
            return nest
        weighted = pytree.map_leaves(lambda leaf: leaf * float(count) if count else np.zeros_like(leaf), nest)
        # The count travels in the same all-reduce, in a type that does not widen it.
        dtype = np.result_type(np.float32, *pytree.leaves(weighted))
        sums, total_count = self.sum((weighted, dtype.type(count)))
        divisor = float(total_count.real) or 1.0
        return pytree.map_leaves(lambda leaf: leaf / divisor, sums)

    def broadcast(self, value: T | None) -> T:
        """Sends rank 0's value to every rank.

        Args:
            value: Any object that pickles. The other ranks' values are ignored, and may be None.

        Returns:
            Rank 0's value.

        Examples:
            >>> lg.parallel.World().broadcast("stop")
            'stop'
        """
        return cast(T, value) if self.size == 1 else self._comm.bcast(value)

    def gather(self, value: T) -> list[T]:
        """Collects one value from each rank, on every rank.

        Args:
            value: Any object that pickles.

        Returns:
            The values in the order of the ranks.

        Examples:
            >>> lg.parallel.World().gather("ready")
            ['ready']
        """
        return [value] if self.size == 1 else self._comm.allgather(value)

    def fail(self, message: str, status: int = 1) -> None:
        """Reports on standard error that this rank has failed. The ``with`` block calls it on an exception.

        If all ranks fail within two seconds, as they do on bad input, only rank 0 prints its message, and the
        call returns. Otherwise this rank prints its message and aborts the whole job.

        Args:
            message: What went wrong. It may be empty.
            status: The job's exit status, if it is aborted.

        Examples:
            >>> lg.parallel.World().fail("no such file")
        """
        if not self._all_ranks_fail():
            outcome = f"failed. {message}" if message else "stopped."
            print(f"rank {self.rank} of {self.size} {outcome}", file=sys.stderr, flush=True)
            time.sleep(0.2)  # The launcher drops output that it has not yet passed on.
            self._comm.Abort(status)
        elif self.rank == 0 and message:
            print(message, file=sys.stderr, flush=True)

    def _all_ranks_fail(self) -> bool:
        """Waits briefly at a barrier that only failed ranks enter, and tells whether all of them came."""
        if self._failure_comm is None:
            return True
        barrier = self._failure_comm.Ibarrier()
        deadline = time.monotonic() + _FAILURE_WAIT_SECONDS
        while not barrier.Test():
            if time.monotonic() >= deadline:
                return False
            time.sleep(0.01)
        return True

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        """On an exception in a job of several ranks, reports it and ends the job, so that no rank hangs."""
        is_clean_exit = isinstance(error, SystemExit) and not error.code
        if error is not None and not is_clean_exit and self.size > 1:
            self.fail("".join(traceback.format_exception(error)))
            raise SystemExit(1)


@functools.cache
def connect() -> World:
    """Joins the ranks that ``mpiexec`` or ``srun`` started.

    Ranks on the same host divide its cores among them, unless ``LOOPGRAD_THREADS`` is set. With no launcher,
    or with ``LOOPGRAD_MPI=0``, the process works alone.

    Returns:
        The world of all ranks. Every call returns the same one.

    Raises:
        ImportError: If several ranks were started, and mpi4py or an MPI library is missing.
        ValueError: If MPI sees fewer ranks than were started, as with the launcher of another MPI library.

    Examples:
        >>> batch = np.arange(8.0)
        >>> with lg.parallel.connect() as world:
        ...     mine = batch[world.rows(len(batch))]
        ...     print(world.average(mine.mean(), count=len(mine)))
        3.5
    """
    launched = _ranks_launched()
    if launched == 1:
        return World()
    try:
        mpi = require("mpi4py.MPI", "mpi")
    except (ImportError, RuntimeError) as error:  # mpi4py raises the second if it finds no MPI library.
        if launched is None:
            # This is rank 0 of a job of unknown size. Any other rank raises below, which ends the job.
            return World()
        raise MissingExtra(f"several ranks were started, and {error}. {_OPT_OUT_ADVICE}") from error
    world = World(mpi.COMM_WORLD)
    if launched is not None and world.size < launched:
        raise ValueError(
            f"{launched} ranks were started but MPI sees {world.size}: use the mpiexec of the MPI library "
            f"that mpi4py loads, or srun --mpi=pmix or --mpi=pmi2. {_OPT_OUT_ADVICE}"
        )
    _share_cores(world, mpi.Get_processor_name())
    return world


def _ranks_launched() -> int | None:
    """Reads from the launcher's environment variables how many ranks it started, without importing MPI.

    Where they give only this process's rank, the result is a lower bound; for rank 0 it is then None, as only
    MPI can tell whether there are others.
    """
    sizes = _integer_variables(*_SIZE_VARIABLES)
    # Of the tasks of srun --pty, only the first has the terminal and runs what is typed there.
    is_interactive = "SLURM_PTY_PORT" in os.environ and os.isatty(0) and not sizes
    if is_interactive or os.environ.get("LOOPGRAD_MPI") == "0":
        return 1
    if not sizes:
        sizes = _integer_variables("SLURM_STEP_NUM_TASKS")
    # A batch script has SLURM_NTASKS too, but runs once, so that variable counts only in a step of srun.
    steps = _integer_variables("SLURM_STEP_ID", "SLURM_STEPID")
    if not sizes and any(step < _FIRST_SPECIAL_STEP for step in steps):
        sizes = _integer_variables("SLURM_NTASKS")
    if sizes:
        return max(sizes)
    rank = max(_integer_variables(*_RANK_VARIABLES), default=0)
    if rank > 0:
        return rank + 1
    return None if _integer_variables("PMIX_RANK", "PMI_RANK") else 1


def _integer_variables(*names: str) -> list[int]:
    """Returns the values of those of the environment variables that are set to a whole number."""
    return [int(os.environ[name]) for name in names if os.environ.get(name, "").isdecimal()]


def _share_cores(world: World, host: str) -> None:
    """Limits loopgrad's and BLAS's threads, so that the ranks on one host do not oversubscribe its cores."""
    my_cores = machine.affinity()
    cores_by_local_rank = [
        cores for their_host, cores in world.gather((host, my_cores)) if their_host == host
    ]
    # A launcher may have bound each rank to cores of its own, so only ranks that overlap with this one count.
    sharers = [cores for cores in cores_by_local_rank if cores & my_cores]
    threads = len(my_cores) // len(sharers)
    if quota := machine.cpu_quota():
        threads = min(threads, quota // len(cores_by_local_rank))
    threads = max(1, threads)
    threadpoolctl.threadpool_limits(threads)
    if not os.environ.get("LOOPGRAD_THREADS"):
        set_threads(threads)
