"""Turning a recorded run into a circuit of named variables with formulas.

A *gate* is a graph node with its value. A *cell* is a scan whose step has been spliced into the circuit, and
its *ports* are the gates through which values enter and leave that step. A *variable* is a gate that the
reader sees under a name; the gates between variables appear only inside formulas.

``wiring`` turns the run's nodes into gates, ``grouping`` chooses the variables, and ``variables.Circuit``
gives them formulas and, with ``naming``, names. ``gates`` defines the cell and the operations that only
circuits have.
"""
