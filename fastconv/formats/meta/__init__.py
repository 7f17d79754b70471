"""Meta's Llama releases."""
