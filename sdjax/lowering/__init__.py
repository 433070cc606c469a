"""From a graph to a jitted function.

`plan` decides what runs where, `evaluate` traces it, and `runtime` compiles and caches the result.
"""
