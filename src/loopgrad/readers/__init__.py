"""Users' files to arrays: tables as people save them, UEA/UCR ``.ts`` files and WAV."""

from loopgrad.readers.layout import read_table
from loopgrad.readers.table import Column, Table, as_table
from loopgrad.readers.ts import read_ts
from loopgrad.readers.wav import Sound, read_wav

__all__ = ["Column", "Sound", "Table", "as_table", "read_table", "read_ts", "read_wav"]
