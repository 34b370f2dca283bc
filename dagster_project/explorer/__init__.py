"""The explorer: a read-only web app over a workspace."""
