"""Files to batches, the one training loop and the model file. A kind of task is one module."""
