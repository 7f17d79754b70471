"""Adapters: reading them, and merging them into a model."""
