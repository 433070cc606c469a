"""What users touch: `SameDiff`, `SDVariable`, the op namespaces and `load`."""
