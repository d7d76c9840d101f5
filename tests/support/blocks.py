"""Block tables for tests that hand a worker its steps without an engine."""

from tokenmill_protocol.messages import CacheGroup, NewBlocks


def whole_table(blocks, groups=None):
    """Give a sequence these numbered blocks in every cache group. By default there is one."""
    groups = groups or [CacheGroup()]
    pages, first, new = sum(group.pages for group in groups), 0, []
    for number, group in enumerate(groups):
        own = [block * pages + first + page for block in blocks for page in range(group.pages)]
        new.append(NewBlocks(number, 0, own))
        first += group.pages
    return new


def groups_of(runner):
    return runner._model.groups if runner else None


def state_of(runner, id):
    """The pages of a sequence's one working state, at the far end of the cache from its blocks."""
    if not runner:
        return []
    cache = runner._model.cache
    end = cache.num_pages - id * cache.layout.state_pages
    return list(range(end - cache.layout.state_pages, end))
