"""Runs attacks over a split, and turns their results into rows and statistics."""
