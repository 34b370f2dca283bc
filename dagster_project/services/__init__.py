"""Long-running processes: entry points, the supervisor, health checks and the configuration watcher."""
