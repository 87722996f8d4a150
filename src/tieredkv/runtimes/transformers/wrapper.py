"""Standing in for one method of one model."""

from typing import Any

from tieredkv.runtimes.transformers.cache import TieredCache
from tieredkv.runtimes.transformers.versions import CACHE_KEYWORDS


class Wrapper:
    """An object and not a closure, so that a deep copy of the model calls the copy and not the original."""

    method: str

    def __init__(self, module: Any) -> None:
        self.module = module
        self.replaced: Any = vars(module).get(self.method)  # accelerate sets its own forward on the instance

    @property
    def __wrapped__(self) -> Any:
        """The stock method. The name lets `inspect.signature` find it."""
        return self.replaced or getattr(type(self.module), self.method).__get__(self.module)

    @classmethod
    def install(cls, module: Any) -> None:
        if not isinstance(vars(module).get(cls.method), cls):
            setattr(module, cls.method, cls(module))

    @classmethod
    def remove(cls, module: Any) -> None:
        wrapper = vars(module).get(cls.method)
        if isinstance(wrapper, cls):
            delattr(module, cls.method)
            if wrapper.replaced:
                setattr(module, cls.method, wrapper.replaced)


def take_cache(arguments: dict[str, Any]) -> TieredCache | None:
    """Remove our cache from `arguments`, under either spelling. Any other cache is left alone."""
    ours = [arguments[name] for name in CACHE_KEYWORDS if isinstance(arguments.get(name), TieredCache)]
    if not ours:
        return None
    for name in CACHE_KEYWORDS:
        arguments.pop(name, None)
    return ours[0]
