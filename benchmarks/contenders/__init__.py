"""One module for each library, imported only in that library's own process.

A *job* is a function of a case that does the setting up and returns the call to be timed. That call returns
a dict of arrays, under the same names in every library, so that the answers can be compared.
"""
