"""Finding and watching processes that may end at any moment."""

import contextlib

import psutil


def query(process, method, if_gone=()):
    """Call a method of a `psutil.Process`, or return `if_gone` if the process has ended."""
    with contextlib.suppress(psutil.NoSuchProcess):
        return getattr(process, method)()
    return if_gone


def alive(processes):
    dead = psutil.STATUS_ZOMBIE
    return [each for each in processes if each.is_running() and query(each, "status", dead) != dead]


def descendants(service, module):
    """Return the processes below a service that run the given module."""
    children = psutil.Process(service.process.pid).children(recursive=True)
    return [child for child in children if module in query(child, "cmdline")]
