"""MindSpeed-MM's checkpoints of video models."""
