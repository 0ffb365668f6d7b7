"""From an image to a backbone's input."""
