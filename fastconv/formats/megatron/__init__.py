"""Megatron-Core's rank files and distributed checkpoints."""
