"""What a memory holds, in bytes and in files. It knows no runtime and no policy."""
