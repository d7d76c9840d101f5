"""Tells a request that crashes engines from one that happened to be running when they died.

A suspected request is isolated: the engine runs it in steps of its own, so that the next crash
has only one possible cause.
"""

from dataclasses import dataclass

# Isolation covers the token that crashed, and the one before, whose step may have been lost too.
_ISOLATED_TOKENS = 2
_ISOLATED_CRASHES_TO_BLAME = 2
# A crash outside the workers cannot be traced to one request by isolating it, so it takes more.
_SHARED_CRASHES_TO_BLAME = 5
# A kill nearly always comes from outside, so it is weaker evidence than a crash. But it can also
# be the operating system's answer to a request that exhausts the memory.
_KILLS_TO_ISOLATE = 2
_ISOLATED_KILLS_TO_BLAME = 3


@dataclass(slots=True)
class CrashHistory:
    """The engine deaths that one request has seen. The counts restart when it makes progress.

    Both methods take the number of tokens that the request has generated, and whether it was
    running isolated. They return whether it is now blamed, and so must not run again.
    """

    isolate_until: int = 0
    """The request is isolated until it has this many output tokens."""
    _crashes: int = 0
    _kills: int = 0
    _isolated_kills: int = 0
    _generated_at_kill: int = 0

    def record_crash(self, generated: int, *, isolated: bool) -> bool:
        """Record that an engine reported a crash while it was working on this request."""
        self._crashes = self._crashes + 1 if generated < self.isolate_until else 1
        self.isolate_until = generated + _ISOLATED_TOKENS
        limit = _ISOLATED_CRASHES_TO_BLAME if isolated else _SHARED_CRASHES_TO_BLAME
        return self._crashes >= limit

    def record_kill(self, generated: int, *, isolated: bool) -> bool:
        """Record that an engine which had this request was killed, froze or was cut off."""
        if generated > self._generated_at_kill:
            self._kills, self._isolated_kills, self._generated_at_kill = 0, 0, generated
        self._kills += 1
        self._isolated_kills += isolated
        if self._kills >= _KILLS_TO_ISOLATE:
            self.isolate_until = max(self.isolate_until, generated + 1)
        return self._isolated_kills >= _ISOLATED_KILLS_TO_BLAME
