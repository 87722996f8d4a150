"""The documents that `serve` and `mcp` offer, as an archive that follows their files. It imports no torch."""
