"""A destination on a file system: staged, journalled and renamed into place."""
