"""The parts of the manual that are made while it is built."""
