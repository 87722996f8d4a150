"""The arithmetic of the memory: `reference` is its definition, and `cpu` is held to it."""
