"""What the plan and the kernels need to know about a GPU."""

import attrs

# The least that any supported card has: compute capability 8.6, 8.9 and 12.0 stop here.
PORTABLE_SHARED_BYTES = 99 * 1024


@attrs.frozen(kw_only=True)
class Card:
    name: str
    capability: int  # compute capability times ten: 86 for an RTX 3090
    multiprocessors: int
    shared_bytes: int  # the most shared memory that one block may have
    installed_bytes: int
    memory_bytes: int  # of those, what other programs leave free
    dependent_launch: bool  # programmatic dependent launch (PDL): a kernel may start while the last one finishes

    @classmethod
    def nominal(cls, memory_bytes: int) -> "Card":
        """Returns a card like an RTX 4090 with this much memory, to plan for when the real one is not here."""
        return cls(
            name=f"{memory_bytes / 2**30:.3g} GiB GPU",
            capability=89,
            multiprocessors=128,
            shared_bytes=PORTABLE_SHARED_BYTES,
            installed_bytes=memory_bytes,
            memory_bytes=memory_bytes,
            dependent_launch=False,
        )

    def portable(self) -> "Card":
        """Returns this card, held to what every supported card can do."""
        return attrs.evolve(self, shared_bytes=min(self.shared_bytes, PORTABLE_SHARED_BYTES), dependent_launch=False)

    @property
    def has_warpgroups(self) -> bool:
        """Whether kernels may use wgmma. Like PDL, it is off on a card that is held to be portable."""
        return self.capability == 90 and self.dependent_launch

    @property
    def context_bytes(self) -> int:
        """An estimate of what the driver keeps for itself: thread stacks, kernel code and cuBLASLt."""
        return (360 << 20) + self.multiprocessors * (2 << 20)
