"""Random slot tables, for tests of the ops that read one."""

import numpy as np

from ninfer.ops.slots import SLOT, SlotTable


def random_table(device, rng, slots, context, vocabulary):
    """Fills slots with any valid state: with drafts or forced tokens, near the limit, frozen. Token 0 is common."""
    table, records = SlotTable.allocate(device, slots, context, vocabulary), np.zeros(slots, SLOT)
    for record in records:
        record["length"] = rng.integers(context - 2)
        record["limit"] = limit = rng.integers(record["length"] + 2, context + 1)
        record["known"] = min(limit, record["length"] + rng.choice([1, 1, 1, 4]))
        record["filled"] = min(limit, record["known"] + rng.integers(16))
        record["frozen"], record["seed"] = rng.random() < 0.15, rng.integers(2**63)
        record["forced_acceptance"], record["stop_tokens"] = rng.choice([-1, -1, 0.7]), rng.choice([-1, vocabulary - 1])
    history = rng.integers(vocabulary, size=(slots, context)) * (rng.random((slots, context)) < 0.3)
    device.upload(table.slots, records)
    device.upload(table.history, history.astype(np.int32))
    return table
