"""Stage 1: rewrites from one graph to another, which leave only operations that have machine code."""
