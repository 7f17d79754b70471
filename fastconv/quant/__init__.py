"""Quantization schemes: what each stores, and how that is read, cut and joined."""
