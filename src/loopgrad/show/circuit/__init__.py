"""What ran, as a circuit: gates with values and gradients, grouped into the variables that a reader sees."""
