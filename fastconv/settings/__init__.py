"""What a model computes beyond its tensors, as typed settings, and the tables of fields that store them."""
