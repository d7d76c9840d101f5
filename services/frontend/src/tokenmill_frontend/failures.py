"""The errors that a valid request can end with. An invalid one raises `InvalidRequest`."""


class GenerationFailed(RuntimeError):
    """A request failed in the server."""


class NoEngine(GenerationFailed):
    """No engine could run the request before its deadline."""


class CrashesEngines(GenerationFailed):
    """The request takes down whichever engine runs it, so it must not be sent again."""
