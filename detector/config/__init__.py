"""Settings, recipes and the user's own code."""
