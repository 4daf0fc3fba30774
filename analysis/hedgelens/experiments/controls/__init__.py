"""The baselines, nulls and checks that the original study lacks."""

PART = "Baselines and nulls"
