"""What ``connect`` makes of each launcher's variables. MPI is a stand-in here."""

import os
import sys
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from loopgrad import parallel
from loopgrad.runtime import machine
from loopgrad.runtime.extras import MissingExtra

ALONE = [
    "",
    "PMIX_RANK=0",
    "PMI_SIZE= SLURM_STEP_NUM_TASKS=",
    "PMIX_RANK=0 SLURM_STEP_NUM_TASKS=1 SLURM_NTASKS=8 SLURM_PROCID=0 SLURM_STEP_ID=0",
    "SLURM_NTASKS=8 SLURM_PROCID=0",  # sbatch runs its script once
    "SLURM_NTASKS=8 SLURM_PROCID=0 SLURM_STEP_ID=4294967290",  # salloc's shell
    "OMPI_COMM_WORLD_SIZE=1 PMIX_RANK=0 SLURM_STEP_NUM_TASKS=2 SLURM_PROCID=1",  # mpiexec in a task
    "SLURM_STEP_NUM_TASKS=2 SLURM_PROCID=1 LOOPGRAD_MPI=0",
]
SEVERAL = [
    "PMI_SIZE=2",
    "OMPI_COMM_WORLD_SIZE=2 SLURM_STEP_NUM_TASKS=1",
    "PMIX_RANK=1",
    "SLURM_STEP_NUM_TASKS=2 SLURM_PROCID=0",
    "SLURM_STEP_NUM_TASKS=2 SLURM_PROCID=0 SLURM_PTY_PORT=1",  # srun, from an interactive shell
    "SLURM_NTASKS=2 SLURM_PROCID=0 SLURM_STEP_ID=3",
    "SLURM_NTASKS=2 SLURM_PROCID=1",
]


@pytest.fixture
def connect(monkeypatch):
    def run(variables, size=None, terminal=False):
        """With an MPI that sees ``size`` ranks, all on this host, or with no mpi4py."""
        comm = Mock(Get_rank=lambda: 0, Get_size=lambda: size, allgather=lambda value: [value] * size)
        mpi = size and SimpleNamespace(COMM_WORLD=comm, Get_processor_name=lambda: "host")
        with monkeypatch.context() as patch:
            patch.setitem(sys.modules, "mpi4py.MPI", mpi)
            patch.setattr(os, "environ", dict(pair.split("=") for pair in variables.split()))
            patch.setattr(os, "isatty", lambda _: terminal)
            patch.setattr(parallel.threadpoolctl, "threadpool_limits", Mock())
            patch.setattr(parallel, "set_threads", run.set_threads)
            return parallel.connect.__wrapped__()

    run.set_threads = Mock()
    return run


@pytest.mark.parametrize("variables", ALONE)
def test_one_task_trains_alone_without_mpi4py(connect, variables):
    assert connect(variables).size == 1


def test_an_interactive_shell_is_one_task(connect):
    assert connect("SLURM_STEP_NUM_TASKS=4 SLURM_PROCID=0 SLURM_PTY_PORT=1", terminal=True).size == 1


@pytest.mark.parametrize("variables", SEVERAL)
def test_several_tasks_train_one_model_or_none(connect, variables):
    assert connect(variables, size=2).size == 2
    with pytest.raises(MissingExtra, match=r"mpi4py.*LOOPGRAD_MPI=0"):
        connect(variables)
    with pytest.raises(ValueError, match=r"2 ranks were started but MPI sees 1.*srun --mpi"):
        connect(variables, size=1)


def test_mpi_is_asked_where_the_launcher_gives_no_size(connect):
    assert connect("PMIX_RANK=0", size=3).size == 3


@pytest.mark.parametrize(("quota", "threads"), [(None, 8), (6, 3), (1, 1)])
def test_ranks_divide_the_cores_and_the_quota(connect, monkeypatch, quota, threads):
    monkeypatch.setattr(machine, "affinity", lambda: set(range(16)))
    monkeypatch.setattr(machine, "cpu_quota", lambda: quota)
    connect("PMI_SIZE=2", size=2)
    connect.set_threads.assert_called_once_with(threads)
