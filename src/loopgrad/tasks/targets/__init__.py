"""What a model predicts for each row or sequence: a class (``classes``) or a number (``regression``)."""
