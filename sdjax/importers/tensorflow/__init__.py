"""The TensorFlow importer. It reads the files itself, and never imports TensorFlow."""
