"""Turns users' files into arrays: tables as people save them, UEA/UCR ``.ts`` files, and sound.

A table passes through these modules in order:

1. ``text`` decodes the bytes, ``records`` splits the lines into cells, and ``header`` finds the row of names.
   ``table_file.read_table`` drives the three, and gives a ``Table`` of text cells.
2. ``table`` reads a column as numbers or dates on request, with the help of ``numbers`` and ``dates``.
3. ``cleaning`` takes out units and codes for a missing value.
4. ``columns``, ``levels`` and ``features`` decide what a model learns from, and make its input matrix.
5. For series, ``times`` finds the time of each row, and puts the rows in order.

Nothing is passed over in silence. What is left out gets a note in ``Table.notes``, and what cannot be told
safely is a *question*: a ``ValueError`` that names the option which answers it, as ``arguments`` spells it.
"""

from loopgrad.readers.table import Column, Table, as_table
from loopgrad.readers.table_file import read_table
from loopgrad.readers.ts import read_ts
from loopgrad.readers.wav import Sound, read_wav

__all__ = ["Column", "Sound", "Table", "as_table", "read_table", "read_ts", "read_wav"]
