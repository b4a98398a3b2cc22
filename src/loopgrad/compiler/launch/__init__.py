"""Stage 5: links the compiled kernels into one native call, and runs it on the worker threads."""
