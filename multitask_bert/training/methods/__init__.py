"""Optional training methods, one per file. docs/methods.md describes them."""
