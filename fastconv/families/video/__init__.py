"""Sora-style video transformers, as they are released and as MindSpeed-MM trains them."""

from fastconv.families.video import cogvideox, hunyuan, pixart, wan

FAMILIES = (wan.FAMILY, *cogvideox.FAMILIES, pixart.OPEN_SORA_PLAN, hunyuan.FAMILY, pixart.STEP_VIDEO)
