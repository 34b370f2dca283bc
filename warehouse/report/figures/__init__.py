"""The report's Matplotlib figures, their shared style, and their rendering to PNG."""
