"""Speculative decoding by multi-token prediction (MTP), with the extra decoder layer that Qwen's checkpoints include.

The layer drafts one token at a time. From the hidden state at position p and the token at p + 1 it predicts the token
at p + 2. It has its own KV cache, whose row p depends on the token at p + 1.
"""

from ninfer.plugin import (
    Batch,
    CheckpointError,
    Columns,
    DraftContext,
    Drafter,
    Features,
    OptionError,
    Options,
    Projection,
    Proposer,
    Residual,
    Specimen,
    Tensor,
    Weights,
    draft_batch,
    embed,
    hookimpl,
    last_rows,
    linear,
    offer_drafts,
    with_media,
)
from ninfer_qwen36.model import AttentionMixer, Layer, Qwen
from ninfer_shortlist import DraftHead

DEFAULT_DRAFTS, MOST_DRAFTS = 3, 7  # each costs a pass of the LM head, so more pay only at a high acceptance rate


class Mtp(Drafter):
    def __init__(self, context: DraftContext, target: Qwen, weights: Weights) -> None:
        config, hidden = target.config, target.config.hidden
        self._embedding = target.embedding
        self._embedding_norm, self._hidden_norm, self._norm = (
            weights.norm(f"mtp.{name}.weight", hidden, config.epsilon, plus_one=True)
            for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")
        )
        self._join = weights.matrix({"mtp.join": weights.tensor("mtp.fc.weight", hidden, 2 * hidden)})
        self._layer = Layer(config, weights, context.memory, "mtp.layers.0", attends=True)
        self._head = DraftHead(context)

    def observe(self, batch: Batch, features: Features) -> None:
        """Stores the batch's keys and values, which is all that prefill needs."""
        mixer = self._layer.mixer
        assert isinstance(mixer, AttentionMixer)
        normed = self._input(batch, features.hidden).for_matmuls(self._layer.input_norm)
        mixer.attention.store(batch, linear(batch, normed, mixer.inputs))

    def draft(self, consumed: Batch, features: Features) -> None:
        if not consumed.wanted_drafts:
            self.observe(consumed, features)
            return
        # The accepted positions are run again from the target's hidden states, to replace the KV rows made in drafting.
        hidden = last_rows(consumed, self._forward(consumed, features.hidden), "mtp hidden")
        for step in range(consumed.wanted_drafts):
            batch = draft_batch(consumed, offset=step - 1, width=1)
            if step:
                hidden = self._forward(batch, hidden)
            scores = self._head.scores(batch, hidden, shift=2)
            if not step:
                scores.note_confidence()
            offer_drafts(batch, scores.sample(), shift=2)

    def _input(self, batch: Batch, hidden: Tensor) -> Residual:
        features = self._embedding.columns
        joined = batch.activations("mtp input", 2 * features)
        following = with_media(batch, embed(batch, self._embedding, shift=1), shift=1)
        Residual(batch, following).normed(self._embedding_norm, Columns(joined))
        Residual(batch, Projection.of(hidden)).normed(self._hidden_norm, Columns(joined, features))
        return Residual(batch, linear(batch, joined, self._join))

    def _forward(self, batch: Batch, hidden: Tensor) -> Tensor:
        residual = self._input(batch, hidden)
        self._layer(batch, residual)
        return residual.normed(self._norm)


class MtpProposer:
    name = "mtp"

    def drafts(self, options: Options) -> int:
        return (options.draft_tokens or DEFAULT_DRAFTS) if options.spec == self.name else 0

    def most_drafts(self, options: Options) -> int:
        return MOST_DRAFTS

    def offered_by(self, weights: Weights) -> bool:
        return not weights.random and weights.has("mtp.fc.weight")

    def build(self, context: DraftContext) -> Mtp:
        if not isinstance(context.target, Qwen):
            raise OptionError(
                f"--spec mtp needs a Qwen model, and {context.target_info.name} is none; use --spec ngram"
            )
        weights = context.weights
        if location := context.options.draft_model:
            weights = weights.for_drafter(context.open_checkpoint(location), has_experts=weights.has_experts)
        if not weights.has("mtp.fc.weight"):
            raise CheckpointError(
                f"{weights.checkpoint.location} has no MTP tensors, which saving with transformers drops; "
                "name the original checkpoint with --draft-model, or use --spec ngram"
            )
        return Mtp(context, context.target, weights)


@hookimpl
def ninfer_proposers() -> list[Proposer]:
    return [MtpProposer()]


@hookimpl
def ninfer_specimens() -> list[Specimen]:
    return [Specimen("mtp", "qwen3.6-dense", {"spec": "mtp"})]
