"""Formulas in index notation: read from gates, differentiated, simplified and printed."""
