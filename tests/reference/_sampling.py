"""The kept set of one row, by a stable sort."""

import numpy as np


def find_kept_tokens(logits, temperature=1, top_k=0, top_p=1, min_p=0):
    logits = np.float64(logits)
    order = np.argsort(-logits, stable=True)[: np.sum(logits > -np.inf)]
    order = order[: 1 if temperature == 0 else top_k if top_k > 0 else None]
    weights = np.exp((logits[order] - logits.max()) / (temperature or 1))
    count = np.sum(weights >= min(min_p, 1))
    if top_p < 1:
        count = min(count, 1 + np.sum(weights.cumsum() < top_p * weights.sum()))
    return np.isin(np.arange(len(logits)), order[:count])
