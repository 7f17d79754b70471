"""Ranges of files over HTTP, on connections that stay open. The hub's own client keeps too few of them."""

from __future__ import annotations

import re
import ssl
from collections.abc import Mapping
from functools import cache
from urllib.parse import unquote, urlsplit
from urllib.request import getproxies, proxy_bypass

import urllib3

from fastconv.io.remote.store import CHUNK_BYTES, IN_FLIGHT, Chunks, RequestFailed

_TIMEOUT_SECONDS = 60
_MOST_SKIPPED = 1 << 20  # Bytes that are read and dropped when a mirror ignores a range.

# Retrying is left to `Store`. A redirect to another host drops the Authorization header.
_ONLY_REDIRECTS = urllib3.Retry(total=None, connect=0, read=0, other=0, redirect=10, respect_retry_after_header=False)


class RangesIgnored(Exception):
    pass


class Connections:
    def __init__(self) -> None:
        self._pools: dict[str, urllib3.PoolManager] = {}

    def chunks(self, url: str, headers: Mapping[str, str], start: int, end: int) -> Chunks:
        headers = {**headers, "Range": f"bytes={start}-{end - 1}"}
        try:
            response = self._pool_for(url).request(
                "GET", url, headers=headers, retries=_ONLY_REDIRECTS, timeout=_TIMEOUT_SECONDS, preload_content=False
            )
            with response:  # If it was read to its end, its connection is back in the pool.
                _go_to(response, start)
                for offset in range(start, end, CHUNK_BYTES):
                    yield response.read(min(CHUNK_BYTES, end - offset))
        except (OSError, urllib3.exceptions.HTTPError):
            raise RequestFailed(None) from None

    def _pool_for(self, url: str) -> urllib3.PoolManager:
        scheme, host, *_ = urlsplit(url)
        if host not in self._pools:
            proxy = None if proxy_bypass(host) else getproxies().get(scheme)
            self._pools.setdefault(host, _pool(proxy))
        return self._pools[host]


def _pool(proxy: str | None) -> urllib3.PoolManager:
    if proxy is None:
        return urllib3.PoolManager(maxsize=IN_FLIGHT, ssl_context=_tls())
    address = urllib3.util.parse_url(proxy if "://" in proxy else f"http://{proxy}")
    login = urllib3.make_headers(proxy_basic_auth=address.auth and unquote(address.auth))
    return urllib3.ProxyManager(address.url, proxy_headers=login, maxsize=IN_FLIGHT, ssl_context=_tls())


@cache
def _tls() -> ssl.SSLContext:
    """Reading the system's certificates for each connection would take tens of milliseconds."""
    return ssl.create_default_context()


def _go_to(response: urllib3.BaseHTTPResponse, offset: int) -> None:
    """Raises unless the answer holds the file from there on."""
    if response.status not in (200, 206):
        raise RequestFailed(response.status, wait_asked_in(response.status, response.headers))
    if response.status == 200:
        if offset > _MOST_SKIPPED:
            raise RangesIgnored
        response.read(offset)
    elif not response.headers.get("Content-Range", "").startswith(f"bytes {offset}-"):
        raise RangesIgnored


def wait_asked_in(status: int, headers: Mapping[str, str]) -> float | None:
    """The seconds until a limit on requests is lifted, if an answer tells."""
    if status not in (429, 503):
        return None
    if used_up := re.search(r"\br=0\s*;\s*t=(\d+)", headers.get("RateLimit", "")):
        return float(used_up[1]) + 1  # It is rounded down.
    seconds = headers.get("Retry-After", "").strip()
    return float(seconds) if seconds.isdecimal() else None
