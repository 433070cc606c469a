"""StableHLO modules, as jax2tf saves them, onto the rules for JAX's primitives."""

from sdjax.importers.jax.stablehlo import regions, rules  # noqa: F401  # they register the rules
