"""One turn of a model, for the library, the command and the server alike.

| step | where |
| --- | --- |
| retrieve the passages that bear on a question | `retrieval` |
| render messages in the chat template | `model`, with `template`, `messages` and `tools` |
| prefill, decode and commit | `turn` |
| from logits to thoughts, text and calls | `reply`, with `sampling`, `thinking` and `calls` |
"""
