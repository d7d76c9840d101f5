"""What a reply's text turns out to be. Consecutive pieces of one kind join into a whole."""

from dataclasses import dataclass


@dataclass(slots=True)
class Content:
    text: str


@dataclass(slots=True)
class Reasoning:
    text: str


@dataclass(slots=True)
class ToolCallStart:
    index: int
    """Counts a reply's calls from 0."""
    name: str


@dataclass(slots=True)
class ToolCallArguments:
    index: int
    text: str
    """The next piece of a JSON object."""


Event = Content | Reasoning | ToolCallStart | ToolCallArguments
