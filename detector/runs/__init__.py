"""The run folder, the model file's description and a run's life cycle."""
