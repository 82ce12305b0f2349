"""Where the server may listen, and whom it answers."""

import hmac
import socket
import ssl

from rerank_server.core.errors import RerankError
from rerank_server.core.server_settings import ServerConfig, TlsConfig, is_loopback, join_address

NO_TOKEN = "This server needs its token, in the header `authorization: Bearer TOKEN`."


def check_exposure(settings: ServerConfig) -> None:
    if not (is_loopback(settings.host) or settings.checks_callers):
        raise RerankError(
            f"On {settings.host}, anyone who reaches the port could call the server. "
            "Set server.token (or RERANK_TOKEN), or server.tls with a client_ca."
        )
    if settings.tls:
        tls_context(settings.tls)


def has_token(settings: ServerConfig, authorization: str) -> bool:
    if settings.token is None:
        return True
    scheme, _, given = authorization.partition(" ")
    expected = settings.token.get_secret_value().encode()
    return scheme.lower() == "bearer" and hmac.compare_digest(given.encode(errors="replace"), expected)


def tls_context(tls: TlsConfig) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(tls.cert, tls.key, password=b"")
        if tls.client_ca:
            context.load_verify_locations(tls.client_ca)
            context.verify_mode = ssl.CERT_REQUIRED
    except OSError as error:
        raise RerankError(
            f"server.tls: cannot use {', '.join(str(path) for _, path in tls if path)}: {error.strerror}. "
            "Expected PEM files, and a key without a password that belongs to the certificate."
        ) from None
    return context


def bind(host: str, port: int, flag: str, *, shared: bool = False) -> socket.socket:
    """Return a bound socket. Only a `shared` one can join others on its port."""
    bound = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    try:
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT if shared else socket.SO_REUSEADDR, 1)
        bound.bind((host, port))
    except OSError as error:
        bound.close()
        raise RerankError(
            f"Cannot listen on {join_address(host, port)}: {error.strerror}. "
            f"Choose another with --host or {flag}."
        ) from error
    return bound
