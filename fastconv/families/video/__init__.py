"""Sora-style video transformers, as they are released and as MindSpeed-MM trains them."""
