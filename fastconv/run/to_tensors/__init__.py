"""Fills torch tensors."""
