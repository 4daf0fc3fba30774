"""The files that Quarto needs before it runs any cell."""
