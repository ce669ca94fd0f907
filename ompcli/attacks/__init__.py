"""Attacks propose candidates. They never score them: the evaluator does."""
