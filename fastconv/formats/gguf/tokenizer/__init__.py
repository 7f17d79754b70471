"""The tokenizer inside a GGUF file: made from the files that transformers loads, and turned back into them."""
