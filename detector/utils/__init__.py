"""Files, leases, signals, progress and errors."""
