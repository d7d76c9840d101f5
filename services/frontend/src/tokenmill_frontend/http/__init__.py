"""The HTTP server. It serves the routes of any `Dialect`, and knows no API's spelling itself.

A request passes through `connections`, `origins`, `gate` and `app`, in that order. `exchange` reads
its body and writes its reply.
"""
