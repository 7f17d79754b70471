"""Sources that are not on this machine: object storage and the Hugging Face hub."""
