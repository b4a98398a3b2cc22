"""Stage 3: orders the instructions of a kernel, fuses them into loop nests and places their values."""
