"""Device code only. `backends` chooses the configurations, allocates and launches."""
