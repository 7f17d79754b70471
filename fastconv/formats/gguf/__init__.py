"""llama.cpp's single file: its tensors, settings and tokenizer."""
