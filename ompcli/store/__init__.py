"""Models on disk: folders, runs, the zoo and the OMP authors' checkpoints."""
