"""uvicorn's HTTP/1.1, with a limit on a request's head, and with offers to upgrade declined."""

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

_MAX_HEAD_BYTES = 1 << 16


class Http11(HttpToolsProtocol):
    """Trailers and the framing of chunks count as heads.

    The parser takes all that follows a head with `Upgrade` for another protocol, the body too. So
    such a head is parsed a second time, without that header.
    """

    _unfinished = 0
    """The bytes of the reads since the last that ended a head or held some body."""
    _declined = b""
    """The head to parse again."""

    def data_received(self, data: bytes) -> None:
        self._unset_keepalive_if_required()
        self._unfinished += len(data)
        try:
            self._parse(data)
        except httptools.HttpParserError:
            self.logger.warning("A client sent something that is not HTTP/1.1.")
            self.send_400_response("This is not a valid HTTP/1.1 request.")
        if self._unfinished > _MAX_HEAD_BYTES and not self.transport.is_closing():
            self.send_400_response(
                f"The URL and headers have at least {self._unfinished} bytes, and the limit is "
                f"{_MAX_HEAD_BYTES}. Shorten them."
            )

    def _parse(self, data: bytes | memoryview) -> None:
        while data:
            try:
                self.parser.feed_data(data)
                return
            except httptools.HttpParserUpgrade as upgrade:
                data = memoryview(data)[upgrade.args[0] :]
            if head := self._declined:
                self._declined = b""
                self.parser = httptools.HttpRequestParser(self)
                self.parser.set_dangerous_leniencies(lenient_data_after_close=True)  # As uvicorn's.
                self.parser.feed_data(head)

    def on_headers_complete(self) -> None:
        self._unfinished = 0
        parser = self.parser
        if parser.should_upgrade() and (method := parser.get_method()) != b"CONNECT":
            lines = [b"%b %b HTTP/%b" % (method, self.url, parser.get_http_version().encode())]
            lines += [b"%b: %b" % header for header in self.headers if header[0] != b"upgrade"]
            self._declined = b"\r\n".join([*lines, b"", b""])
        else:
            self.on_request()

    def on_request(self) -> None:
        """Start on the request whose head is whole."""
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._unfinished = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        if not self._declined:
            super().on_message_complete()
