"""Stage 4: writes LLVM IR for each kernel, compiles it and caches the machine code."""
