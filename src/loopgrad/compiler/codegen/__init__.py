"""Stage 4, code generation: writes LLVM IR for each kernel, compiles it, and caches the machine code.

A *kernel* is a native function ``void kernel(table)``. Its one argument is a table of 64-bit words, which
holds sizes, strides and addresses. We vectorize and tile the code ourselves; LLVM only picks instructions
and registers.

The kernels of a scan, in which the sizes of one row are constants:

- ``kernel.py``: the loops over blocks of rows, chunks of steps and stages.
- ``frame.py``: such a kernel's table, and the address of each value.
- ``loop_nests.py``: fused elementwise work and reductions.
- ``tiles.py``: matrix products, one register tile at a time.
- ``calls.py``: calls of other functions, such as LAPACK's or the sort in ``argsort.py``.
- ``shares.py``: divides a large loop nest or product among threads, if the scan has too few rows for them.
- ``subnormals.py``: has the CPU flush subnormal numbers to zero meanwhile.
- ``sort_rows.py``: sorts the rows by length beforehand, if they have lengths.

The kernels outside any scan, which are told their sizes when they run:

- ``region_kernel.py``: fused elementwise work and reductions.
- ``matmul.py`` and ``matvec.py``: matrix-matrix and vector-matrix products.

What they all use:

- ``ir.py``: the builder of LLVM text. Read it first.
- ``argument_table.py``: the header that every table starts with.
- ``elementwise.py``: the code and the cost of each elementwise operation. The longer ones are in
  ``exp_log.py``, ``trigonometry.py`` and ``rounding.py``.
- ``native.py`` and ``disk_cache.py``: from LLVM text to a function in memory.
"""
