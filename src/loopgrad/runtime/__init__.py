"""What running needs from the process: cores and memory, threads, buffers, progress and optional imports."""
