"""The order of the data, the position in it, and the processes that load it."""
