"""Fetch one file. It appears under its name only when it is complete and has the right checksum."""

from collections.abc import Callable
from http.client import HTTPException
from pathlib import Path
from urllib.request import urlopen

from tqdm import tqdm

from sg.data.checks import require_timeout
from sg.data.files import written_atomically
from sg.errors import UsageError

MAX_DOWNLOAD_BYTES = 2**28  # CIFAR-10, the largest file, has 163 MiB


def download(mirror: str, destination: Path, *, is_intact: Callable[[Path], bool], timeout: float) -> Path:
    """Fetch `destination`'s name from the address `mirror`, giving up after `timeout` silent seconds."""
    require_timeout(timeout)
    url = f"{str(mirror).rstrip('/')}/{destination.name}"
    try:
        with written_atomically(destination) as partial:
            _fetch(url, partial, timeout)
            if not is_intact(partial):
                raise ValueError("its checksum is wrong")
    except (OSError, HTTPException, ValueError) as error:
        raise UsageError(
            f"Could not download {url}: {error}. Check the network, set data.mirror to another address, "
            f"or put the file in {destination.parent}."
        ) from error
    return destination


def _fetch(url: str, path: Path, timeout: float) -> None:
    with urlopen(url, timeout=timeout) as response, path.open("wb") as file:
        promised = int(response.headers.get("Content-Length", 0))
        with tqdm(desc=url, total=promised or None, unit="B", unit_scale=True, disable=None) as progress:
            while max(promised, file.tell()) <= MAX_DOWNLOAD_BYTES:
                if not (chunk := response.read(2**16)):
                    break
                progress.update(file.write(chunk))
            else:
                raise ValueError(f"it is larger than the limit of {MAX_DOWNLOAD_BYTES // 2**20} MiB")
        if file.tell() < promised:
            raise ValueError(f"it was truncated after {file.tell():,} of {promised:,} bytes")
