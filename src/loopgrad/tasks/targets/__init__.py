"""What a model predicts for each row or sequence: a class (``classes``) or a number (``regression``).

Each has two halves. A *target* (``Labelled``, ``Measured``) serves a task: it reads the column to predict and
splits the rows. A *predictor* (``Classifier``, ``Regressor``) is mixed into a model: it turns the net's last
layer into predictions, a loss and a score. Tables, sequences and stepwise series all use these.
"""
