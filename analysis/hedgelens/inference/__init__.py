"""Cached responses, rollouts, activations and interventions."""
