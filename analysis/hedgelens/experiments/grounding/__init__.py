"""What the model would have written: next-token probabilities and rollouts."""

PART = "What the model would have written"
