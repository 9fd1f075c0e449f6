"""Moving one file over HTTP, for as long as it makes fair progress."""

import queue
import sys
import threading
import time
from collections.abc import Generator, Iterator
from contextlib import closing
from typing import BinaryIO

import requests
from tqdm import tqdm

SILENCE = 10.0  # seconds to wait for a connection, or for its next byte
# A source has PATIENCE seconds for each QUOTA bytes: 20 kB/s, under half of Toronto's throttled rate.
PATIENCE = 25.0
QUOTA = 500_000


def transfer(url: str, file: BinaryIO, size: int, title: str) -> None:
    """Write the `size` bytes at `url` to `file`, or raise an OSError that says in a few words why not."""
    # A text bar on stdout suits terminals and notebooks, which show stderr in red.
    bar = tqdm(desc=title, total=size, unit="B", unit_scale=True, file=sys.stdout, mininterval=0.5)
    with bar, closing(_paced(_chunks(url))) as chunks:
        for chunk in chunks:
            file.write(chunk)
            if file.tell() > size:
                raise OSError("it sent more than the file holds")
            bar.update(len(chunk))


def _chunks(url: str) -> Iterator[bytes]:
    """The file's content. A connection that drops after making progress resumes where it stopped."""
    received = 0
    while True:
        start = received
        headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={start}-"} if start else {})
        try:
            with requests.get(url, headers=headers, stream=True, timeout=SILENCE) as response:
                if not response.ok:
                    raise OSError(f"it answered with HTTP status {response.status_code}")
                if start and response.status_code != 206:
                    raise OSError("the connection dropped, and the server cannot resume")
                for chunk in response.iter_content(2**14):
                    received += len(chunk)
                    yield chunk
                return
        except requests.exceptions.SSLError as error:
            raise OSError("no secure connection; behind a proxy, set REQUESTS_CA_BUNDLE") from error
        except requests.RequestException as error:
            if received == start:
                raise OSError("it stopped sending" if received else "no answer") from error


def _paced(chunks: Iterator[bytes]) -> Generator[bytes, None, None]:
    """Pass `chunks` on, and give up when they come too slowly.

    A socket's timeout covers neither a name look-up that hangs nor a server that sends a byte now and
    then. So a second thread does the waiting, and this one keeps the time.
    """
    inbox: queue.SimpleQueue[bytes | Exception | None] = queue.SimpleQueue()
    abandoned = threading.Event()

    def receive() -> None:
        try:
            for chunk in chunks:
                if abandoned.is_set():
                    return
                inbox.put(chunk)
            inbox.put(None)
        except Exception as error:
            inbox.put(error)

    threading.Thread(target=receive, name="cifar10-download", daemon=True).start()
    deadline, owed = time.monotonic() + PATIENCE, QUOTA
    try:
        while (item := inbox.get(timeout=max(0, deadline - time.monotonic()))) is not None:
            if isinstance(item, Exception):
                raise item
            yield item
            owed -= len(item)
            if owed <= 0:
                deadline, owed = time.monotonic() + PATIENCE, QUOTA
    except queue.Empty:
        raise TimeoutError(f"it is slower than {QUOTA / PATIENCE / 1000:.0f} kB/s") from None
    finally:
        abandoned.set()
