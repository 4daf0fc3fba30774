"""Readers for user input: prompt tables, conversations, responses, word lists and spans."""
