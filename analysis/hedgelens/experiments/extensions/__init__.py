"""Other personas, words, models, domains and hook points."""

PART = "Other conditions"
