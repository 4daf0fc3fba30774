"""What edits to the model's activations and text cause."""

PART = "Interventions"
