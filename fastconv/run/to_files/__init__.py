"""Writes a plan's files, so that the destination is either absent or complete."""
