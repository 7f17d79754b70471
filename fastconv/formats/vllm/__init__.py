"""vLLM's per-rank parameters."""
