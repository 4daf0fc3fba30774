"""Tokens and activations that other tools captured."""
