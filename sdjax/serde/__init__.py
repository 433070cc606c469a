"""The native file format and the writers. No format is written yet."""
