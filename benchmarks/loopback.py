"""Starts MPI ranks on this machine. They talk over shared memory, and nothing listens on the network."""

import os
import sys
from pathlib import Path

# From the mpich wheel. Its usual launcher would open a port on every interface.
MPIEXEC = Path(sys.executable).with_name("mpiexec.gforker")


def launch(ranks, *arguments, **variables):
    """Arguments for ``subprocess.run`` or ``Popen`` that run ``python *arguments`` on each rank."""
    transport = {"UCX_TLS": "self,sm", "UCX_NET_DEVICES": "lo", "FI_PROVIDER": "tcp", "FI_TCP_IFACE": "lo"}
    command = [MPIEXEC, "-n", ranks, sys.executable, *arguments]
    return {"args": list(map(str, command)), "env": os.environ | transport | variables, "text": True}
