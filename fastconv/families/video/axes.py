"""Axes that the video families share."""

# The hidden size again, for the other side of a square matrix. It also ties the heads that are found on the
# tensor-parallel ranks to tensors that are whole, which reveals a missing rank when there is no config.
HIDDEN = "(head channel)"
HEADS = "([head] channel)"
FACTORS = {"two": 2, "three": 3, "six": 6}

# What diffusers-style configs have in common.
SETTINGS = {
    "num_layers": "layer",
    "num_attention_heads": "head",
    "attention_head_dim": "channel",
    "in_channels": "in",
    "out_channels": "out",
}
