"""Options that settle how a data file is read. All are detected when left out."""

from isotrain.config.options import Options


class Reading(Options):
    """Reading data"""
