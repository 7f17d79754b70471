"""One fetch for all ranks of a group: each reads a portion of the source, and passes on what the others need."""
