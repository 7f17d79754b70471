"""A destination in S3: parts are uploaded as they are made, and nothing shows until all are there."""
