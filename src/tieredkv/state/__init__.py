"""What a memory holds: plain tensors, with no knowledge of transformers or of policies."""
