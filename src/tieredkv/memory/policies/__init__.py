"""What a memory does with the tokens that leave its ring. One file is one policy."""
