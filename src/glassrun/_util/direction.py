"""Guesses from a metric's name which way is better."""

import re

_LOWER_IS_BETTER = re.compile(
    r"loss|error|perplexity|entropy|cost|wait|seconds$"
    r"|(?<![a-z])(r?mse|mae|nll|ppl|bits|bpc|bpb|wer|fid|err)(?![a-z])"
)


def lower_is_better(metric: str) -> bool:
    return _LOWER_IS_BETTER.search(metric.lower()) is not None
