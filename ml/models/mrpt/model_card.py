"""Rendering of the model card of a trained MRPT.

The card has no timings, because it is hashed with the fit, and no losses, because a refit trains on holdout rows.
"""

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from purgeline.ml.models.contract import Examples
from purgeline.ml.models.mrpt.layout import PathNetworkLayout
from purgeline.ml.models.mrpt.params import PATCH_SIZES, MrptParams, TransformerShape

MODEL_CARD_FILE_NAME = "model-card.md"
_FUSION_DESCRIPTIONS = {
    "shared": "one encoder over all tokens",
    "cross": "an encoder for each scale, fused by cross-attention",
}
_LIMITATIONS = (
    "It is for research, is no investment advice, and claims no profit. It has seen only the symbols and dates above, "
    "so it shares any survivor bias of that universe. It reads bars: no quotes, news or fundamentals. Its scores "
    "are in the study's report."
)


def render_model_card(
    params: MrptParams,
    shape: TransformerShape,
    layout: PathNetworkLayout,
    parameter_counts: Mapping[str, int],
    examples_by_role: Mapping[str, Examples],
    training_log: Sequence[Mapping[str, float]],
    training_setup: str,
) -> str:
    """Return the model card as Markdown.

    `parameter_counts` maps each weight's name to its size, `examples_by_role` holds the fit and stop rows, and
    `training_setup` is a sentence that states the seed, device and precision.
    """
    base = f"the distribution forecast by `{params.parent}`" if params.parent else "a Student-t of the trailing scale"
    branches = [
        (name, branch.bucket, branch.length, len(branch.columns), PATCH_SIZES[name], branch.length // PATCH_SIZES[name])
        for name, branch in layout.branches.items()
    ]
    counts_by_module: Counter[str] = Counter()
    for name, count in parameter_counts.items():
        counts_by_module[name.removeprefix("body.").partition(".")[0]] += count
    best_epoch = min(training_log, key=lambda epoch: epoch["stop_loss"])["step"]
    loss = "pinball loss" if params.head == "quantile" else "negative log likelihood"
    paragraphs = [
        f"# Model card: MRPT {params.preset}",
        f"It forecasts the distribution of each of the next {layout.steps} one-bar log returns, from the bars that "
        f"were complete at the origin. Its {params.head} head starts from {base}, and learns a "
        "correction.",
        "## Inputs",
        _render_table(("Branch", "Bars in a bucket", "Buckets", "Features", "Patch", "Tokens"), branches),
        f"A global token holds {layout.statistics} statistics, and each step has its calendar position. "
        + ("It also reads moving and time-of-day averages of its windows. " if params.summaries else "")
        + ("Each training symbol has a learned embedding." if params.identity else "The symbol is not an input."),
        "## Architecture",
        f"Width {shape.width}, {shape.layers} encoder and {shape.decoder_layers} decoder layers, {shape.heads} heads, "
        f"feed-forward width {shape.hidden}; {_FUSION_DESCRIPTIONS[params.fusion]}; regime embedding: {params.regime}.",
        _render_table(
            ("Part", "Trainable parameters"), [*counts_by_module.items(), ("**all**", counts_by_module.total())]
        ),
        "## Training",
        _render_table(
            ("Role", "Rows", "Symbols", "First origin (UTC)", "Last"),
            [_describe_rows(*role) for role in examples_by_role.items()],
        ),
        f"{training_setup} AdamW {params.betas} at a rate of {params.learning_rate:g}, in batches of "
        f"{params.get_batch_size(len(examples_by_role['fit']))}, with gradients clipped at {params.clip:g}.",
        f"Of {len(training_log) - 1} epochs on the {loss}, early stopping selected "
        + (f"epoch {best_epoch}." if best_epoch else "none, so it forecasts its base distribution."),
        "## Intended use and limits",
        _LIMITATIONS,
    ]
    return "\n\n".join(paragraphs) + "\n"


def _describe_rows(role: str, examples: Examples) -> tuple[object, ...]:
    origin = examples.inputs.origin.astype("datetime64[us]").astype("datetime64[m]")
    return role, len(examples), len(np.unique(examples.inputs.symbol)), origin.min(), origin.max()


def _render_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    lines = [
        header,
        ["---"] * len(header),
        *([f"{cell:,}" if isinstance(cell, int) else str(cell) for cell in row] for row in rows),
    ]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
