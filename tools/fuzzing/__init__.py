"""The valid files and the mutations that tools/fuzz.py combines."""
