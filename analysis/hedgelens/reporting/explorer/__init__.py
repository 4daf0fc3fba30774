"""The data that the explorer's scripts display."""
