"""Self-supervised kinds, which learn from plain text."""
