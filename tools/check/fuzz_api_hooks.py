"""The check that schemathesis imports and applies to each reply, for fuzz_api.py."""

import re
from typing import Any

import schemathesis

# A random choice may hold a byte that the vocabulary lacks, which shows only once it is chosen.
_STREAM_ERROR = re.compile(rb'\ndata: {"error":(?!.*no token of this model can write)')
_REQUIRED = {"prompt": "Once", "messages": [{"role": "user", "content": "Hi"}], "tokens": [1]}


@schemathesis.check
def served_without_the_refused_fields(context: Any, response: Any, case: Any) -> None:
    """Nearly every random body has some field out of range, and would test nothing behind that.

    So the field that a refusal names is dropped or put right, and the rest is sent again. What is
    served in the end is asked for as a stream too, which a random body seldom is.
    """
    body = dict(case.body) if isinstance(case.body, dict) else {}
    streamed = bool(body.get("stream"))
    while True:
        failed = response.status_code >= 500 or _STREAM_ERROR.search(response.content)
        assert not failed, f"{response.content[-300:]!r} for {body or case.body!a}"
        field = response.json()["error"]["param"] if response.status_code >= 400 else None
        if field in body and body[field] != _REQUIRED.get(field, ...):
            del body[field]
            if field in _REQUIRED:
                body[field] = _REQUIRED[field]
        elif response.status_code == 200 and case.path.endswith("completions") and not streamed:
            body["stream"] = streamed = True
        else:
            return
        again = case.operation.Case(body=body, media_type="application/json")
        response = again.call(timeout=120)
        case.operation.validate_response(response, case=again)
