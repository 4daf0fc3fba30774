"""The original study's experiment and its follow-up."""

PART = "The original experiment and its follow-up"
