"""Keeping the pool in step with the engines that exist: finding, checking and following them."""

import asyncio
import contextlib
import logging
import uuid
from collections.abc import AsyncIterator, Iterator, Sequence

import zmq
from msgspec.structs import replace

from tokenmill_config import Config, ConfigError
from tokenmill_config.fleet_secret import fleet_secret
from tokenmill_frontend.fleet._decoding import OtherVersions
from tokenmill_frontend.fleet.connection import Connection, connect
from tokenmill_frontend.fleet.discovery import Target
from tokenmill_frontend.fleet.link import Link
from tokenmill_frontend.fleet.pool import Pool
from tokenmill_hub.model_identity import differences
from tokenmill_protocol.curve import Keys
from tokenmill_protocol.messages import (
    Alone,
    Beat,
    Farewell,
    Hello,
    ToFrontend,
    Tokens,
    Unavailable,
    Versions,
    Welcome,
)
from tokenmill_protocol.socket_files import UnusableFolder, check_private

_log = logging.getLogger(__name__)

_RESOLVE_SECONDS = 1.0
_RECONNECT_SECONDS = 0.02
_AFTER_REFUSAL_SECONDS = 2.0


class _Unfit(Exception):
    """Why an engine is not used."""


class _LacksModel(_Unfit):
    """`explanation` is for the clients of a frontend that has no other engine."""

    def __init__(self, reason: str, explanation: str) -> None:
        super().__init__(reason)
        self.explanation = explanation


class _Membership:
    """Lets only engines with one model into the pool, for as long as the frontend lives."""

    _context: zmq.Context[zmq.Socket[bytes]]

    def __init__(self, config: Config, engines: Sequence[str], marks: dict[str, str]) -> None:
        self.pool = Pool(config.fleet.engine_wait_timeout)
        self._targets = [Target(text, config.fleet.engine_port) for text in engines]
        # A launcher's engines are in a private folder.
        self._local = all(target.local for target in self._targets)
        secret = None if self._local else fleet_secret(config.fleet)
        self._keys = Keys(secret) if secret else None
        self._patience = config.fleet.peer_timeout
        self._hello = Hello(Versions(), uuid.uuid4().hex, marks)
        self._listed: dict[Target, set[str]] = {}
        self._followed: set[str] = set()
        self._lacking_model: dict[str, str] = {}

    async def run(self) -> None:
        """Until cancelled."""
        try:
            # Owned by this task, so that it outlasts the sockets however often that is cancelled.
            with zmq.Context() as self._context:
                async with asyncio.TaskGroup() as tasks:
                    tasks.create_task(self.pool.expire_waiting())
                    for target in self._targets:
                        tasks.create_task(self._discover(target, tasks))
        except Exception as error:
            _log.exception("The frontend lost track of its engines.")
            self._give_up(error)
            self.pool.close()

    def _give_up(self, error: Exception) -> None:
        if not self.pool.first_model.done():
            self.pool.first_model.set_exception(error)

    async def _discover(self, target: Target, tasks: asyncio.TaskGroup) -> None:
        while True:
            self._listed[target] = await target.addresses()
            for address in self._listed[target] - self._followed:
                self._followed.add(address)
                self._note_lack(address, "")
                tasks.create_task(self._follow(address, target.local))
            await asyncio.sleep(_RESOLVE_SECONDS)

    async def _follow(self, address: str, local: bool) -> None:
        """A connection outlasts its name, so that a hiccup of the DNS costs nothing."""
        complaint, refused_before = "", False
        while any(address in addresses for addresses in self._listed.values()):
            try:
                with self._connect(address, local) as connection:
                    if await self._attend(address, connection, local):
                        complaint = ""
                # Once can be an engine that died in the middle of it.
                if connection.refused and refused_before and not local:
                    raise _Unfit("the handshake failed, so check that --fleet-secret is the same")
                refused_before = connection.refused
                self._note_lack(address, "")
                await asyncio.sleep(_RECONNECT_SECONDS)
            except _Unfit as unfit:
                self._note_lack(
                    address, unfit.explanation if isinstance(unfit, _LacksModel) else ""
                )
                if local and not self.pool.first_model.done():  # No other will ever be there.
                    self._give_up(ConfigError(f"The engine cannot be used: {unfit}."))
                elif str(unfit) != complaint:
                    _log.error("The engine at %s is not used: %s.", address, unfit)
                complaint = str(unfit)
                await asyncio.sleep(_AFTER_REFUSAL_SECONDS)
        self._followed.remove(address)
        self._note_lack(address, "")

    def _note_lack(self, address: str, explanation: str) -> None:
        """Once every engine has said that it lacks the model, there is none to wait for."""
        self._lacking_model.pop(address, None)
        if explanation:
            self._lacking_model[address] = explanation
        everyone = self._lacking_model.keys() >= self._followed
        reason = min(self._lacking_model.values(), default="") if everyone else ""
        # In a fleet, an engine that can finish an answer may yet come at another address.
        self.pool.refuse(reason, begun_too=self._local)

    @contextlib.contextmanager
    def _connect(self, address: str, local: bool) -> Iterator[Connection]:
        with contextlib.ExitStack() as stack:
            try:
                check_private(address)
                keys = None if local else self._keys
                connection = stack.enter_context(connect(self._context, address, keys))
            except zmq.ZMQError as error:  # As while clients hold every file descriptor.
                raise _Unfit(f"no socket could be opened for it ({error})") from None
            except UnusableFolder as error:
                raise _Unfit(str(error).rstrip(".")) from None
            yield connection

    async def _attend(self, address: str, connection: Connection, local: bool) -> bool:
        """Returns when the connection has ended, with whether an engine served on it."""
        async with contextlib.aclosing(connection.messages(self._hello, self._patience)) as heard:
            if not (welcome := await self._welcome(heard)):
                return False
            self._note_lack(address, "")
            if welcome.boot_id in self.pool.links:  # One engine, at another of its addresses.
                await asyncio.sleep(_AFTER_REFUSAL_SECONDS)
                return False
            link = Link(address, connection, welcome)
            self.pool.join(link)
            if not local:
                _log.info("The engine at %s is up, on %s.", address, link.model.backend)
            farewell, alone = await self._relay(link, heard)
        if link.flights or not local:
            ending = connection.ending or ("left" if link.beat.draining else "crashed")
            level = logging.INFO if link.beat.draining else logging.WARNING
            moved = len(link.flights)
            _log.log(level, "The engine at %s %s, with %d requests.", address, ending, moved)
        self.pool.leave(link, farewell, alone)
        return True

    async def _welcome(self, heard: AsyncIterator[ToFrontend]) -> Welcome | None:
        """Return the engine's answer to the greeting, if it gives one. Raises `_Unfit`."""
        try:
            answer = await anext(heard, None)
        except OtherVersions as other:
            raise _Unfit(
                f"it speaks protocol versions {other.versions} and this frontend "
                f"{Versions()}, so upgrade the older of the two"
            ) from None
        if isinstance(answer, Unavailable):
            raise _LacksModel(answer.reason.rstrip("."), answer.reason)
        if not isinstance(answer, Welcome):
            return None
        if differing := differences(self._hello.marks, answer.marks):
            raise _LacksModel(
                f"it has another model ({differing})",
                f"Every engine has another model than this frontend ({differing}). If the model's "
                "files changed on purpose, restart the frontend.",
            )
        # What this frontend has no file for, such as the weights, its first engine settles.
        self._hello = replace(self._hello, marks=answer.marks | self._hello.marks)
        return answer

    async def _relay(
        self, link: Link, heard: AsyncIterator[ToFrontend]
    ) -> tuple[Farewell | None, int | None]:
        """The engine's last words, and the request that had it to itself at the end."""
        alone = None
        async for message in heard:
            match message:
                case Tokens():
                    link.deliver(message.outputs)
                case Beat():
                    self.pool.report(link, message)
                case Alone():
                    alone = message.id
                case Farewell():
                    return message, alone
        return None, alone


@contextlib.asynccontextmanager
async def open_pool(
    config: Config, engines: Sequence[str], marks: dict[str, str]
) -> AsyncIterator[Pool]:
    """It may have no engine yet: `first_model` is done once it has had one."""
    membership = _Membership(config, engines, marks)
    running = asyncio.create_task(membership.run())
    try:
        yield membership.pool
    finally:
        membership.pool.close()
        running.cancel()
        await asyncio.wait([running])
