"""Starts MPI ranks on this machine, talking over shared memory and loopback alone."""

import os
import sys
from pathlib import Path

MPIEXEC = Path(sys.executable).with_name("mpiexec")  # from the mpich wheel


def launch(ranks, *arguments, **variables):
    """Arguments for ``subprocess.run`` or ``Popen`` that run ``python *arguments`` on each rank."""
    local = ["-launcher", "fork", "-hosts", "127.0.0.1", "-localhost", "127.0.0.1", "-iface", "lo"]
    transport = {"UCX_TLS": "self,sm", "UCX_NET_DEVICES": "lo", "FI_PROVIDER": "tcp", "FI_TCP_IFACE": "lo"}
    command = [MPIEXEC, *local, "-n", ranks, sys.executable, *arguments]
    return {"args": list(map(str, command)), "env": os.environ | transport | variables, "encoding": "utf-8"}
