"""The memory itself, on NumPy: its layout, its policies, its rows and its files. Nothing here imports PyTorch."""
