"""The workspace file, `purgeline.yaml`: its schema, its step graph, and scaffolding for a new one."""
