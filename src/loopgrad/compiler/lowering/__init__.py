"""Stage 2: turns the nodes of a graph into instructions on strided views of arrays."""
