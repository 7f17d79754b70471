"""What each program that loads the output accepts."""
