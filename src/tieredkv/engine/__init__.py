"""The block step: write, read and, when a block ends, hand its demoted tokens to the policy."""
