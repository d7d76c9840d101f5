"""A batch leads each row to the pages that it can see, within the bound that recordings assume."""

from hypothesis import given
from hypothesis import strategies as st

from tokenmill_protocol.messages import CacheGroup, NewBlocks
from tokenmill_worker.cache.batch_builder import BatchBuilder, most_entries
from tokenmill_worker.cache.block_table import BlockTable

BLOCK, BLOCKS = 4, 16
GROUPS = st.lists(
    st.builds(CacheGroup, st.integers(0, 20), st.integers(1, 3)), min_size=1, max_size=2
)
CHUNKS = st.lists(st.tuples(st.integers(0, 50), st.integers(1, 14)), min_size=1, max_size=12)


@given(GROUPS.map(tuple), CHUNKS)
def test_each_sequence_has_tables_of_its_own_that_hold_all_that_its_rows_see(groups, chunks):
    builder, rows, pages = BatchBuilder(groups, BLOCK), [], iter(range(1, 10**6))
    for start, count in chunks:
        table = BlockTable(groups)
        for number, group in enumerate(groups):
            table.add(NewBlocks(number, 0, [next(pages) for _ in range(BLOCKS * group.pages)]))
        builder.add([0] * count, start, table)
        rows += [table] * count
    batch = builder.build()
    assert len(batch.blocks) <= most_entries(groups, BLOCK, len(chunks), len(rows), BLOCKS * BLOCK)
    assert batch.tables.min() >= 0
    assert all(len(set(starts)) == len(chunks) for starts in batch.tables)
    for table, position, starts in zip(rows, batch.positions, batch.tables.T, strict=True):
        owns = [
            (group, own) for group, each in zip(groups, table.pages, strict=True) for own in each
        ]
        for start, (group, own) in zip(starts, owns, strict=True):
            seen = slice(group.first_block(position, BLOCK), position // BLOCK + 1)
            assert batch.blocks[start:][seen].tolist() == own[seen].tolist()
