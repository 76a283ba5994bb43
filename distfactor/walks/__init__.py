"""Random walks: hitting times, their limit on a graphon, and local communities."""
