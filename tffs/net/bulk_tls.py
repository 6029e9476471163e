"""Reading many TLS records in one call, without the GIL.

`SSLSocket.read` returns one 16 KiB record and takes the GIL for each, so beside a busy Python
thread a download slows twentyfold. OpenSSL's buffering BIO loops over records in C, straight into
the caller's memory. This stacks one on the connection that `ssl` has set up and verified.
Where that cannot be done safely, `attach` returns None and reads go through `ssl`.
"""

import _ssl
import ctypes
import functools
import ssl
import sys
import sysconfig
from ctypes import c_char, c_int, c_long, c_size_t, c_void_p
from typing import Any

_BIO_C_SET_SSL = 109
_BIO_NOCLOSE = 0
_BIO_FLAGS_SHOULD_RETRY = 0x08
_SSL_CTRL_CLEAR_MODE = 78
_SSL_MODE_ENABLE_PARTIAL_WRITE = 0x01
_SSL_MODE_RELEASE_BUFFERS = 0x10
_SOCKET_READ_SIZE = 128 * 1024

_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "BIO_f_buffer": (c_void_p,),
    "BIO_f_ssl": (c_void_p,),
    "BIO_new": (c_void_p, c_void_p),
    "BIO_push": (c_void_p, c_void_p, c_void_p),
    "BIO_ctrl": (c_long, c_void_p, c_int, c_long, c_void_p),
    "BIO_read": (c_int, c_void_p, c_void_p, c_int),
    "BIO_test_flags": (c_int, c_void_p, c_int),
    "BIO_free_all": (None, c_void_p),
    "ERR_clear_error": (None,),
    "OpenSSL_version_num": (ctypes.c_ulong,),
    "SSL_ctrl": (c_long, c_void_p, c_int, c_long, c_void_p),
    "SSL_get_fd": (c_int, c_void_p),
    "SSL_set_read_ahead": (None, c_void_p, c_int),
    "SSL_set_default_read_buffer_len": (None, c_void_p, c_size_t),
}


class _SslSocketFields(ctypes.Structure):
    """The start of CPython's PySSLSocket, after the object header."""

    _fields_ = (("socket", c_void_p), ("ssl", c_void_p), ("context", c_void_p))


@functools.cache
def _openssl() -> Any:
    """The functions of the very OpenSSL that `ssl` uses, or None."""
    if sys.implementation.name != "cpython" or sysconfig.get_config_var("Py_GIL_DISABLED"):
        return None
    try:
        path = _ssl.__file__
        # Only the read gives up the GIL: taking it back is what costs.
        library, releasing = ctypes.PyDLL(path), ctypes.CDLL(path)
        library.BIO_read = releasing.BIO_read  # type: ignore[attr-defined]
        for name, (result, *arguments) in _SIGNATURES.items():
            function = getattr(library, name)
            function.restype, function.argtypes = result, arguments
    except (AttributeError, OSError):  # Linked statically, with its symbols hidden.
        return None
    return library if library.OpenSSL_version_num() == ssl.OPENSSL_VERSION_NUMBER else None


class BulkReader:
    """Once one is attached, every read of the socket must go through it."""

    def __init__(self, openssl: Any, owner: object, connection: int) -> None:
        self._openssl = openssl
        self._owner = owner  # Keeps `connection` from being freed.
        records = openssl.BIO_new(openssl.BIO_f_ssl())
        self._chain = openssl.BIO_new(openssl.BIO_f_buffer())
        if not (records and self._chain):
            raise MemoryError
        openssl.BIO_ctrl(records, _BIO_C_SET_SSL, _BIO_NOCLOSE, connection)
        openssl.BIO_push(self._chain, records)

    def receive_into(self, buffer: memoryview) -> int | None:
        """All that has arrived and fits: None if nothing has, 0 at the end or on an error."""
        openssl = self._openssl
        start = ctypes.addressof(c_char.from_buffer(buffer))
        openssl.ERR_clear_error()  # Errors queue per thread, and a stale one would fail this read.
        count: int = openssl.BIO_read(self._chain, start, len(buffer))
        if count > 0:
            return count
        if openssl.BIO_test_flags(self._chain, _BIO_FLAGS_SHOULD_RETRY):
            return None
        return 0

    def __del__(self) -> None:
        self._openssl.BIO_free_all(self._chain)


def attach(sock: ssl.SSLSocket) -> BulkReader | None:
    """A reader for a non-blocking socket whose handshake is done."""
    openssl, owner = _openssl(), sock._sslobj  # type: ignore[attr-defined]
    if openssl is None or type(owner).__basicsize__ < object.__basicsize__ + 24:
        return None
    fields = _SslSocketFields.from_address(id(owner) + object.__basicsize__)
    # The layout is private, so the pointer is used only if its neighbour is where it should be.
    if fields.context != id(sock.context) or openssl.SSL_get_fd(fields.ssl) != sock.fileno():
        return None
    # Without partial writes, sending also loops in C.
    unwanted = _SSL_MODE_ENABLE_PARTIAL_WRITE | _SSL_MODE_RELEASE_BUFFERS
    openssl.SSL_ctrl(fields.ssl, _SSL_CTRL_CLEAR_MODE, unwanted, None)
    openssl.SSL_set_default_read_buffer_len(fields.ssl, _SOCKET_READ_SIZE)
    openssl.SSL_set_read_ahead(fields.ssl, 1)
    return BulkReader(openssl, owner, fields.ssl)
