"""A file per command. Each checks its options, does the work and returns a result."""
