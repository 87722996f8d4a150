"""OpenAI's protocol, on states of one size. It needs the `serve` extra."""

from tieredkv.errors import require_extra

require_extra("serve", "fastapi", "uvicorn", "llguidance")
