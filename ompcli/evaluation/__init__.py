"""The judge, and the jobs that measure models."""
