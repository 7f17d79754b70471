"""nanotron's checkpoints."""
