"""Operations, graphs of them, the traced array that records them, and their NumPy meaning."""
