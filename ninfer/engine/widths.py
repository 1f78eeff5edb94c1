"""The widths of speculative decoding rounds (drafts + 1). They are few, since each is a CUDA graph per batch size."""

from collections.abc import Mapping

import attrs

from ninfer.modeling.drafter import Drafter

_DRAFT_WIDTHS, _COPY_WIDTHS = (1, 2, 4, 6, 8), (1, 4, 16, 32)
# From so many tokens on, a round is compute-bound: a wider one costs what it gains, and takes more workspace.
_MOST_TOKENS = 128
_ALWAYS_BUILT = 4


def padded(sequences: int) -> int:
    """Rounds a batch size up to a power of two, the sizes that CUDA graphs are captured for."""
    return 1 << (sequences - 1).bit_length()


@attrs.frozen(kw_only=True)
class Widths:
    """Drafts come from a drafter that runs every round, and copies from one that may have none (prompt lookup)."""

    rising: tuple[int, ...]
    usual_drafts: int
    most_drafts: int
    most_copies: int
    exact: bool  # --draft-tokens was given

    @classmethod
    def of(cls, drafters: Mapping[Drafter, int], usual_drafts: int, draft_tokens: int | None) -> "Widths":
        """`drafters` maps each drafter to the most drafts that it offers."""
        drafts, copies = (
            max((most for each, most in drafters.items() if each.every_round == kind), default=0)
            for kind in (True, False)
        )
        widths = {1 + usual_drafts, 1 + drafts, 1 + copies}
        widths |= {each for each in _DRAFT_WIDTHS if each <= drafts} | {each for each in _COPY_WIDTHS if each <= copies}
        rising = tuple(sorted(each for each in widths if not draft_tokens or each > drafts))
        return cls(
            rising=rising, usual_drafts=usual_drafts, most_drafts=drafts, most_copies=copies, exact=bool(draft_tokens)
        )

    def for_batch(self, sequences: int) -> list[int]:
        widest = max(_MOST_TOKENS // padded(sequences), _ALWAYS_BUILT, self.rising[0])
        return [width for width in self.rising if width <= widest]

    def holding(self, sequences: int, drafts: int) -> int:
        """Returns the smallest width that has room for so many drafts, or else the largest."""
        *narrower, widest = self.for_batch(sequences)
        return next((width for width in narrower if width > drafts), widest)

    def drafts_after(self, width: int) -> int:
        """Returns how many tokens a round drafts: enough for another of its width, unless copies made it so wide."""
        return width - 1 if width <= 1 + self.most_drafts else self.usual_drafts
