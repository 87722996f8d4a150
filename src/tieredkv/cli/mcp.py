"""`tieredkv mcp`."""

import signal
import threading
from typing import Annotated

import typer

from tieredkv.cli import options
from tieredkv.cli.console import tell
from tieredkv.cli.inputs import Encoding
from tieredkv.errors import require_extra
from tieredkv.folders import cache_folder


def mcp(
    paths: Annotated[list[str], typer.Argument(metavar="PATH...", help="Folders, files or saved states.")],
    exclude: options.Exclude = None,
    encoding: Encoding = None,
) -> None:
    """Let an agent search and read documents, as an MCP server on standard input and output.

    It follows changes to the files, and loads no language model.
    """
    require_extra("serve", "mcp")
    from tieredkv.archive import semantic
    from tieredkv.collection import tools
    from tieredkv.collection.collection import Collection
    from tieredkv.collection.mirror import Options

    collection = Collection(paths, Options(cache_folder() / "documents", tell, exclude or (), encoding))
    server = tools.create(collection)
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # or Ctrl-C would wait for the SDK's read of standard input to end
    # Loads the reranker, if there is one, while the client connects. The first time that is a download.
    threading.Thread(target=semantic.relevance, args=("ferry", ["ferry"]), daemon=True).start()
    with collection.following():
        server.run()
