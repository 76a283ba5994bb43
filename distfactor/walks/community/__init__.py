"""Local communities around seed nodes."""
