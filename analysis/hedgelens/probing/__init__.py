"""Labels, folds, the solver, metrics and diagonals. Pure functions."""
