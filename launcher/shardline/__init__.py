"""The launcher: run files, data, run folders, the node agent and the back ends. It imports no torch."""

__version__ = "0.1.0"
