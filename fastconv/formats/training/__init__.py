"""What fine-tuning runs save, cut up among their data-parallel ranks. fastconv only reads these formats."""
