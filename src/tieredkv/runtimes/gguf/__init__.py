"""GGUF files, run inside llama.cpp."""
