"""The arithmetic of the memory: attend, select and pool. `reference` defines it, and `cpu` and `gpu` are held to it."""
