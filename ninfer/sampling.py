"""A request's sampling parameters, with every preset and default already applied."""

import attrs

MAX_STOP_TOKENS = 32
MAX_TOP_LOGPROBS = 20


@attrs.frozen(kw_only=True)
class Sampling:
    """The steps apply in this order: bias, mask, penalties (repetition first), top-k, temperature, min-p, top-p.

    Temperature 0 takes the largest logit after the penalties. Ties go to the lower token id.
    """

    temperature: float = 0.0
    top_k: int | None = None  # None keeps every token
    top_p: float = 1.0
    min_p: float = 0.0
    presence_penalty: float = 0.0  # this and the next count output tokens only
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0  # divides the logits of prompt and output tokens, or multiplies negative ones
    seed: int = 0  # unsigned, 64 bits
    logit_bias: tuple[tuple[int, float], ...] = ()  # (token id, added to its logit)
