"""The step interface and the lifecycle that plans, builds, checks and publishes blocks."""
