"""GGUF files, whose weights llama.cpp runs while the memory stands in for its attention."""
