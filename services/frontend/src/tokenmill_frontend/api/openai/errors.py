"""Failures as OpenAI's error objects."""

import msgspec

from tokenmill_frontend.api.errors import describe_failure

_TYPES = {
    400: "BadRequestError",
    401: "AuthenticationError",
    403: "PermissionDeniedError",
    404: "NotFoundError",
    405: "MethodNotAllowedError",
    408: "RequestTimeoutError",
    413: "RequestTooLargeError",
    500: "InternalServerError",
    503: "ServiceUnavailableError",
}


class ErrorDetail(msgspec.Struct):
    message: str
    type: str
    param: str | None
    code: int
    """The HTTP status."""


class ErrorReply(msgspec.Struct):
    error: ErrorDetail


def error_reply(error: Exception) -> ErrorReply:
    """Return the body that tells the client of an error. A fault of the server's is also logged."""
    status, message, field = describe_failure(error)
    return ErrorReply(ErrorDetail(message, _TYPES[status], field, status))
