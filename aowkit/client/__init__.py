"""Querying a suspect, and recording its responses."""
