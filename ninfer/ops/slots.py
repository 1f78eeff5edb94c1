"""Each running request's state on the device, so that a round needs nothing from the host. See slots.cuh."""

import attrs
import numpy as np

from ninfer.arithmetic import ceil_div
from ninfer.devices.device import Device
from ninfer.devices.tensor import Tensor
from ninfer.sampling import MAX_STOP_TOKENS

PAGE_TOKENS = 64
STATE = "sequence state"
IN_PROMPT = 1 << 24  # the flag in `counts`, above the three bytes of the count itself

# Positions count from the start of the prompt, and length < known <= filled <= limit.
SLOT = np.dtype(
    [
        ("known", "i4"),  # tokens of the history that are decided: the prompt, the output, and forced tokens to come
        ("filled", "i4"),  # those and the drafts after them
        ("limit", "i4"),  # the slot freezes when it has this many tokens
        ("frozen", "i4"),  # rounds pass it over until the host resumes it
        ("length", "i4"),  # tokens that the model has consumed; the one at this position is the next round's anchor
        ("pending", "i4"),  # how many of those the last round consumed, which recurrent state has yet to fold in
        ("seed", "u8"),
        ("temperature", "f4"),
        ("top_p", "f4"),
        ("min_p", "f4"),
        ("presence_penalty", "f4"),
        ("frequency_penalty", "f4"),
        ("repetition_penalty", "f4"),  # 0 is off
        ("forced_acceptance", "f4"),  # for benchmarks: keep drafts with this probability; negative is off
        ("top_k", "i4"),  # 0 keeps every token
        ("biased", "i4"),  # the slot's row of `biases` applies
        ("masked", "i4"),  # the slot's rows of the round's token masks apply
        ("top_logprobs", "i4"),  # negative: no log-probabilities are wanted
        ("stop_tokens", "i4", MAX_STOP_TOKENS),  # padded with -1
        ("confidence", "f4"),  # 0 to 1: how sure the drafter is of the drafts that wait; 0 if it does not say
    ]
)

# One sequence's part of a batch: `count` live tokens, at positions from `start`.
SPAN = np.dtype([("slot", "i4"), ("start", "i4"), ("count", "i4"), ("pending", "i4")])


@attrs.frozen
class RotaryShifts:
    """M-RoPE offsets: how far each of a token's three positions (time, height, width) lies from its index."""

    rows: Tensor  # int32 [slots, max context, 3]
    last_rows: Tensor  # int32 [slots]: the last row that is set, which also serves every later token

    @classmethod
    def allocate(cls, device: Device, slots: int, max_context: int) -> "RotaryShifts":
        return cls(
            device.allocate(STATE, (slots, max_context, 3), np.int32), device.allocate(STATE, (slots,), np.int32)
        )

    def at(self, slot: int, indices: np.ndarray) -> np.ndarray:
        """Returns the offsets [tokens, 3], from a table in host memory."""
        return self.rows.array[slot, np.minimum(indices, self.last_rows.array[slot])]


@attrs.frozen
class SlotTable:
    """The state of all slots, in which every tensor has a row for each slot."""

    slots: Tensor  # SLOT
    history: Tensor  # int32 [max context]: the sequence's tokens, then its drafts
    pages: Tensor  # int32 [max context / PAGE_TOKENS]: the page table (block table) of the paged KV cache
    counts: Tensor  # int32 [vocabulary]: how often each token was output; with a repetition penalty, | IN_PROMPT
    biases: Tensor  # float32 [vocabulary]
    shifts: RotaryShifts | None = None  # with --vision

    @classmethod
    def allocate(cls, device: Device, slots: int, max_context: int, vocabulary: int) -> "SlotTable":
        return cls(
            slots=device.allocate(STATE, (slots,), SLOT),
            history=device.allocate(STATE, (slots, max_context), np.int32),
            pages=device.allocate(STATE, (slots, ceil_div(max_context, PAGE_TOKENS)), np.int32),
            counts=device.allocate(STATE, (slots, vocabulary), np.int32),
            biases=device.allocate(STATE, (slots, vocabulary), np.float32),
        )

    @property
    def max_context(self) -> int:
        return self.history.shape[1]

    def offer_draft(self, slot: int, position: int, token: int) -> None:
        """The reference implementation of `offer_draft` in slots.cuh, for a table in host memory."""
        record = self.slots.array[slot]
        if record["known"] <= position <= record["filled"] and position < record["limit"]:
            self.history.array[slot, position] = token
            record["filled"] = position + 1
