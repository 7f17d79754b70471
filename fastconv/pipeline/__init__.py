"""From a source to a logical model, and from that to a plan of the target's tensors and files."""
