"""Ready-made training on users' files: text, tables, series, sequences and sound.

Each kind of task is one module or package with a ``Model`` (weights and how to use them) and a ``Task``
(data, batches, a loss and a score). ``loop.train`` trains any of them, and ``model_file.load_model`` opens
any of their files. ``readers`` parses the files, and ``cli`` is the command on top. Read ``text.py`` first.
"""
