"""The compiler: from a graph to one call of machine code. It knows no calculus, and no cell by name.

``Executable`` compiles a whole graph, for ``jit``, the optimizers and the PyTorch and JAX bridges. ``run``
compiles and runs a single scan, for eager code. Both go through five stages, one folder each:

1. ``passes`` rewrites the graph. Each scan becomes kernels, and the work round it moves into them.
2. ``lowering`` turns nodes into instructions on strided views of arrays.
3. ``scheduling`` fuses instructions into loops, orders them, and decides where values live.
4. ``codegen`` writes LLVM IR for those loops, and compiles it.
5. ``launch`` lists the calls of that code as a *plan*, which one native function runs on several threads.

Throughout, T is a scan's number of steps and B its number of *rows*: the examples of a batch, which run
independently. The plan depends on T, B and the number of threads. The machine code does not, so a new size
compiles nothing. ``target.py`` has the facts about the CPU, and ``tuning.py`` the choices that change only
speed. ``print(jitted.program(*args).plan)`` shows what became of a function.
"""

from loopgrad.compiler.eager import run
from loopgrad.compiler.executable import Executable, get_ready
from loopgrad.compiler.passes.compilable import unsupported_reason

__all__ = ["Executable", "get_ready", "run", "unsupported_reason"]
