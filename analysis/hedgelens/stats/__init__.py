"""Bootstrap resampling and estimates with intervals. Pure functions."""
