"""The commands: the only place where the detector and the cluster meet."""
