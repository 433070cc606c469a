"""The native file format, and the writers of the others."""
