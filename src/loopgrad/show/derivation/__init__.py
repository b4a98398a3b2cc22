"""The chain rule written out, in symbols and then in numbers."""
