"""The mixture of experts (MoE) that replaces the MLP in 35B-A3B: top-k routed experts, and a gated shared expert."""

from pathlib import Path

import numpy as np

from ninfer.plugin import (
    Batch,
    GatedMlp,
    MatmulInput,
    Projection,
    SharedExpert,
    Tensor,
    Weights,
    expert_mlps,
    linear,
    program,
)
from ninfer_qwen36.config import Config, Experts

_SOURCE = Path(__file__).with_suffix(".cu")


class MixtureOfExperts:
    def __init__(self, config: Config, experts: Experts, weights: Weights, prefix: str) -> None:
        hidden, count, width = config.hidden, experts.count, experts.width
        self._experts, self._hidden = experts, hidden
        routers = {
            "moe.router": weights.tensor(f"{prefix}.gate.weight", count, hidden),
            "moe.shared_score": weights.tensor(f"{prefix}.shared_expert_gate.weight", 1, hidden),
        }
        self._router = weights.matrix(routers, as_stored=routers)
        self._shared = GatedMlp(weights, f"{prefix}.shared_expert", hidden, experts.shared_width, role="shared")
        both = weights.tensor(f"{prefix}.experts.gate_up_proj", count, 2 * width, hidden).stacked()
        rows = np.arange(count * 2 * width).reshape(count, 2, width)  # each expert has gate rows, then up rows
        parts = {"experts.gate": both.select(rows[:, 0].ravel()), "experts.up": both.select(rows[:, 1].ravel())}
        down = weights.tensor(f"{prefix}.experts.down_proj", count, hidden, width).stacked()
        share_read = experts.per_token / count
        self._gate_up = weights.matrix(parts, gated=True, share_read=share_read, quantize_activations=False)
        self._down = weights.matrix({"experts.down": down}, share_read=share_read, quantize_activations=False)

    def __call__(self, batch: Batch, x: MatmulInput) -> Projection:
        device, per_token = batch.device, self._experts.per_token
        logits = linear(batch, x, self._router, "router")
        choices = device.scratch("expert choices", (batch.tokens, per_token), np.int32)
        weights = device.scratch("expert weights", (batch.tokens, per_token), np.float32)
        shared_weights = device.scratch("shared expert weights", (batch.tokens,), np.float32)
        if device.card:
            kernel = program(
                _SOURCE,
                Logits=logits.cpp_type,
                EXPERTS=self._experts.count,
                PER_TOKEN=per_token,
                SCORE_COLUMN=logits.parts["moe.shared_score"].start,
            )
            arguments = logits.tensor, batch.spans, batch.width, choices, weights, shared_weights
            device.launch(kernel, "route", (batch.tokens,), 32, *arguments)
        else:
            device.compute(self._route, batch, logits, choices, weights, shared_weights)
        # `terms` holds the routed experts' weighted outputs in order of rank, and then the shared expert's.
        dtype = device.activation_dtype if batch.bulk else np.float32
        terms = device.scratch("expert terms", (batch.tokens, per_token + 1, self._hidden), dtype)
        shared = SharedExpert(self._shared.gate_up, self._shared.down, shared_weights)
        expert_mlps(batch, x, choices, weights, self._gate_up, self._down, terms, shared)
        if not device.native:
            return Projection(terms)  # the next norm adds them up, as it does split-K partial sums
        total = device.scratch("mixed", (batch.tokens, self._hidden), np.float32)  # kernels in C take one term
        device.compute(_add_up, terms, total)
        return Projection.of(total)

    def _route(
        self, batch: Batch, logits: Projection, choices: Tensor, weights: Tensor, shared_weights: Tensor
    ) -> None:
        """The reference top-k router. The lower index wins a tie, and the weights are a softmax over the chosen k."""
        scores = logits.values("moe.router")
        best = np.argsort(-scores, axis=1, kind="stable")[:, : self._experts.per_token]
        chosen = np.take_along_axis(scores, best, axis=1)
        likelihoods = np.exp(chosen - chosen[:, :1])
        weights.array[:] = likelihoods / likelihoods.sum(axis=1, keepdims=True)
        shared_weights.array[:] = 1 / (1 + np.exp(-logits.values("moe.shared_score")[:, 0]))
        choices.array[:] = -1  # padding reads no expert
        for span in batch.live_spans():
            choices.array[span.rows] = best[span.rows]


def _add_up(terms: Tensor, total: Tensor) -> None:
    terms.array.sum(axis=1, out=total.array)
