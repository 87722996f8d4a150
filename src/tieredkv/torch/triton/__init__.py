"""The block step for an NVIDIA GPU, in Triton. It has never run on a GPU, only in Triton's interpreter.

One launch serves all rows and heads, whatever their capacities, through tables that stay on the device. A decode step
reads nothing back. Scores, the repack and the backward pass stay in PyTorch, and a step cannot be captured in a CUDA
graph. The host is likely to limit the speed, since it makes several launches for each layer and visits every row.

A 16-bit model's attention multiplies in 16 bits and sums in float32. Other products use three tf32 passes. Splits
depend on the batch, so other rows can change a row's rounding. Tile sizes have not been tuned.
"""
