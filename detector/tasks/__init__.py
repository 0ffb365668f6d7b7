"""The Task contract, the built-in tasks, and the model that joins one to a backbone."""
