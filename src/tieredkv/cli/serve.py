"""`tieredkv serve`."""

import gc
import ipaddress
import logging
import re
import socket
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Annotated

import typer

from tieredkv.cli import options
from tieredkv.cli.console import tell
from tieredkv.cli.inputs import Encoding
from tieredkv.cli.loading import chosen_memory, keep_compiled_code, load_runtime
from tieredkv.errors import InputError, StateError
from tieredkv.folders import cache_folder
from tieredkv.sizes import readable

MIB = 1 << 20
LAST_SECONDS = 5  # that open requests get when the server is stopped
# Clients must give up an idle connection first, or a request can meet its closing. httpx and uvicorn both wait 5.
IDLE_SECONDS = 120
# The model gives up the GIL at every operation, and waits this long for it while a large request is being prepared.
SWITCH_SECONDS = 0.0002


def serve(
    documents: Annotated[
        list[str] | None,
        typer.Option(metavar="PATH", help="A folder, a file or a state that every chat can draw on. Repeat for more."),
    ] = None,
    exclude: options.Exclude = None,
    encoding: Encoding = None,
    host: Annotated[str, typer.Option(metavar="H", help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(metavar="N", min=0, max=65535, help="0 takes a free one.")] = 8000,
    api_key: Annotated[
        str | None,
        typer.Option(metavar="KEY", envvar="TIEREDKV_API_KEY", help="Require it as a bearer token or x-api-key."),
    ] = None,
    no_key: Annotated[
        bool, typer.Option("--no-key", help="Serve other machines without a key. Anyone who reaches it can use it.")
    ] = False,
    state_dir: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR", help="Keep more states here, and the index of --documents. They outlast a restart."
        ),
    ] = None,
    max_states: Annotated[int, typer.Option(metavar="N", min=1, help="The most states to keep in RAM.")] = 32,
    max_memory: Annotated[
        int | None,
        typer.Option(
            metavar="MIB", min=1, help="The size of all states in RAM.  [default: 4096, less if RAM is short]"
        ),
    ] = None,
    max_disk: Annotated[int, typer.Option(metavar="MIB", min=1, help="The size of the states in --state-dir.")] = 4096,
    max_batch: Annotated[int, typer.Option(metavar="N", min=1, help="Answers decoded together.")] = 8,
    max_queue: Annotated[int, typer.Option(metavar="N", min=0, help="Requests that may wait; more get 429.")] = 64,
    max_request: Annotated[int, typer.Option(metavar="MIB", min=1, help="A larger request gets 413.")] = 32,
    model: options.Model = None,
    revision: options.Revision = None,
    memory: options.Memory = None,
    device: options.Device = None,
    gpu_layers: options.GpuLayers = "auto",
    dtype: options.Dtype = None,
    compile: options.Compile = False,
    draft: options.Draft = True,
    archive: Annotated[
        str,
        typer.Option(
            metavar="SIZE|unlimited|off",
            help="Keep each conversation's text too, and show the model the passages that match a question.",
        ),
    ] = "unlimited",
    passage_tokens: options.PassageTokens = None,
    trained_length: options.TrainedLength = None,
    aliases: Annotated[
        list[str] | None, typer.Option("--alias", metavar="NAME", help="A name for clients to use; repeat for more.")
    ] = None,
    origins: Annotated[
        list[str] | None,
        typer.Option(
            "--allow-origin", metavar="URL", help="Let web pages from here call it; * is any. Repeat for more."
        ),
    ] = None,
    hosts: Annotated[
        list[str] | None,
        typer.Option(
            "--allow-host", metavar="NAME", help="Answer to this host name too, as behind a proxy. Repeat for more."
        ),
    ] = None,
) -> None:
    """Serve the model to OpenAI's, Anthropic's and Ollama's clients.

    It speaks Chat Completions, Responses, Messages and Ollama's API. A conversation never fills, and only its new part
    is prefilled.
    """
    from tieredkv.collection.collection import Collection
    from tieredkv.collection.mirror import Options

    if (exclude or encoding) and not documents:
        raise InputError("--exclude and --encoding are for --documents, which is not given")
    if api_key == "":
        raise InputError("--api-key is empty")
    if api_key and no_key:
        raise InputError("--no-key contradicts the key in --api-key or TIEREDKV_API_KEY")
    if not all(map(str.strip, aliases or [])):
        raise InputError("--alias is empty")
    archive_size, origins = _archive_size(archive), [*map(_origin, origins or [])]
    hosts = [*map(_host_name, hosts or []), host.lower()]
    is_public = not _is_loopback(host, port)
    if is_public and not (api_key or no_key):
        raise InputError(f"other machines can reach {host}: give --api-key, or --no-key to let anyone use the model")
    if is_public and api_key:
        hosts.append("*")  # clients may know the machine by any name, and the key keeps web pages out
    collection = None
    if documents:
        keep_in = (state_dir or cache_folder()) / "documents"
        collection = Collection(documents, Options(keep_in, tell, exclude or (), encoding))
    if state_dir:
        _make_folder(state_dir)
    with _bound(host, port) as listener:
        if compile:
            keep_compiled_code()
        memory = chosen_memory(memory, model, revision)

        from tieredkv.server import app, grammar_check
        from tieredkv.server.runner import Runner
        from tieredkv.server.service import Service
        from tieredkv.server.store import Store, holds_float32

        import uvicorn  # isort: skip (tieredkv.server says what to install if it is missing)

        allow_bfloat16 = not (state_dir and holds_float32(state_dir))  # a state serves only its own dtype
        runtime = load_runtime(model, device, dtype, trained_length, allow_bfloat16, revision, gpu_layers)
        logging.basicConfig(format="tieredkv: %(message)s")
        if collection:
            collection.refresh()
        threading.stack_size(grammar_check.STACK_BYTES)
        store = Store(runtime, memory, max_states, state_dir, max_disk * MIB, max_memory and max_memory * MIB)
        current = collection.current if collection else None
        name = model or options.DEFAULT_MODEL
        service = Service(name, runtime, store, archive_size, aliases or (), current, passage_tokens, draft)
        runner = Runner(runtime, store, max_batch)
        if compile:
            runtime.compile()
        if runtime.compiles:
            tell("compiling the step; the first time for a model this takes minutes")
        runner.start()

        limits = app.Limits(max_queue, max_request * MIB, api_key)
        application = app.create(service, runner, limits, origins, hosts)
        config = uvicorn.Config(
            application, log_level="warning", timeout_keep_alive=IDLE_SECONDS, timeout_graceful_shutdown=LAST_SECONDS
        )
        gc.collect()
        gc.freeze()  # or a full collection would stall every answer while it walks torch and transformers
        sys.setswitchinterval(SWITCH_SECONDS)
        address, port = listener.getsockname()[:2]
        if "*" in origins and not api_key:
            tell("any web page that is opened on this machine can use the model: consider --api-key")
        url = f"http://{f'[{address}]' if ':' in address else address}:{port}/v1"
        kept = f"up to {readable(store.most_bytes)} of states"
        tell(f"serving {service.name} with {store.empty.summary}, and {kept}, at {url}")
        tell(f"chat in a browser: {url.removesuffix('v1')}")
        with collection.following() if collection else nullcontext():
            uvicorn.Server(config).run([listener])


def _archive_size(given: str) -> int | None:
    from tieredkv.archive.archive import parse_size

    return None if given.strip().lower() == "off" else parse_size(given)


def _origin(given: str) -> str:
    """As a browser sends it, since the two are compared letter by letter."""
    if not re.fullmatch(r"\*|[a-z][a-z\d+.-]*://[^/?#@*\s]+", origin := given.lower().removesuffix("/")):
        raise InputError(f"--allow-origin takes * or a scheme and a host, such as http://localhost:3000, not {given}")
    return origin.removesuffix({"http": ":80", "https": ":443"}.get(origin.partition(":")[0], ""))


def _host_name(given: str) -> str:
    if not re.fullmatch(r"\*|[\w.-]+|\[[\da-f:.]+\]", name := given.lower(), re.ASCII):
        raise InputError(f"--allow-host takes * or a name with no scheme or port, such as llm.example.com, not {given}")
    return name.strip("[]").removesuffix(".")


def _make_folder(folder: Path) -> None:
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise StateError(f"cannot keep states in {folder}: {error.strerror}") from None


def _is_loopback(host: str, port: int) -> bool:
    with _naming_the_address(host, port):
        address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0][4]
    return ipaddress.ip_address(address[0]).is_loopback


def _bound(host: str, port: int) -> socket.socket:
    """A socket that listens. It is made before the model loads, so that a port in use is found at once.

    Linux lets a second server bind a port until the first one listens, so clients that come early are left to wait.
    """
    with _naming_the_address(host, port):
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, kind, protocol)
        try:
            # SO_REUSEADDR lets a restart take its port back. On Windows it would take the port of a running server.
            listener.setsockopt(socket.SOL_SOCKET, getattr(socket, "SO_EXCLUSIVEADDRUSE", socket.SO_REUSEADDR), 1)
            listener.bind(address)
            listener.listen()
        except OSError:
            listener.close()
            raise
    return listener


@contextmanager
def _naming_the_address(host: str, port: int) -> Iterator[None]:
    try:
        yield
    except (OSError, UnicodeError) as error:
        raise InputError(f"cannot listen on {host}, port {port}: {getattr(error, 'strerror', error)}") from None
