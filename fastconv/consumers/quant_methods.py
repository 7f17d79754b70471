"""The values of `quant_method` that fastconv writes, by which a consumer picks its loader."""

COMPRESSED_TENSORS, BLOCK_FP8, BITSANDBYTES = "compressed-tensors", "fp8", "bitsandbytes"
