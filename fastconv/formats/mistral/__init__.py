"""Mistral's own releases."""
