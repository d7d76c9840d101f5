"""uvicorn's HTTP/1.1, with a limit on a request's head, and with offers to upgrade declined."""

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

_MAX_HEAD_BYTES = 1 << 16


class Http11(HttpToolsProtocol):
    """The limit on a head's size also applies to trailers and to the framing of chunks.

    After a head with `Upgrade`, httptools treats the rest as another protocol, even the request's
    body. So such a head is parsed a second time, without that header.
    """

    _head_bytes = 0
    """The bytes received since the last read that ended a head or held part of a body."""
    _head_to_reparse = b""
    """A head that offered an upgrade, without that header, waiting to be parsed again."""

    def data_received(self, data: bytes) -> None:
        self._unset_keepalive_if_required()
        self._head_bytes += len(data)
        try:
            self._parse(data)
        except httptools.HttpParserError:
            self.logger.warning("A client sent something that is not HTTP/1.1.")
            self.send_400_response("This is not a valid HTTP/1.1 request.")
        if self._head_bytes > _MAX_HEAD_BYTES and not self.transport.is_closing():
            self.send_400_response(
                f"The URL and headers have at least {self._head_bytes} bytes, and the limit is "
                f"{_MAX_HEAD_BYTES}. Shorten them."
            )

    def _parse(self, data: bytes | memoryview) -> None:
        while data:
            try:
                self.parser.feed_data(data)
                return
            except httptools.HttpParserUpgrade as upgrade:
                data = memoryview(data)[upgrade.args[0] :]
            if head := self._head_to_reparse:
                self._head_to_reparse = b""
                self.parser = httptools.HttpRequestParser(self)
                self.parser.set_dangerous_leniencies(lenient_data_after_close=True)  # As uvicorn's.
                self.parser.feed_data(head)

    def on_headers_complete(self) -> None:
        self._head_bytes = 0
        parser = self.parser
        if parser.should_upgrade() and (method := parser.get_method()) != b"CONNECT":
            lines = [b"%b %b HTTP/%b" % (method, self.url, parser.get_http_version().encode())]
            lines += [b"%b: %b" % header for header in self.headers if header[0] != b"upgrade"]
            self._head_to_reparse = b"\r\n".join([*lines, b"", b""])
        else:
            self.on_request()

    def on_request(self) -> None:
        """Start the request, now that its head is complete."""
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        if not self._head_to_reparse:
            super().on_message_complete()
