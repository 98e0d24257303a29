"""What all fits share: moments, metrics, and the driver that runs an analysis."""
