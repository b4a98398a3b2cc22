"""Stage 5, launch: lists the calls of a program's kernels as a plan, and runs that on several threads.

A *plan* is plain data: an array of 64-bit words. One native function, the *driver*, runs any plan, so a whole
program costs a single call from Python. A *command* is one entry of a plan, and a *task* is one thread's part
of a command.

- ``commands.py``: turns units into commands, and decides how many tasks each is worth.
- ``workspace.py``: places the temporary arrays in one block of memory, the *workspace*.
- ``plan.py``: encodes the commands as words, and handles whatever the driver returns to Python for.
- ``driver.py``: the driver's machine code, and the layout of a plan.
- ``mailbox.py``: the machine code by which tasks, and shares of a large step, are handed to worker threads.
- ``team.py``: those threads, or PyTorch's in their place.
"""
