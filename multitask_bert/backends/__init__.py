"""Device selection, and faster equivalents of `bert.py`'s operations for each kind of device."""
