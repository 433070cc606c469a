"""The ops. Every module here is imported with `sdjax.ops`, which registers what it defines."""
