"""Which way a metric is better: -1 stands for lower, and 1 for higher."""

import re

_LOOKS_LOWER = re.compile(
    r"loss|error|perplexity|entropy|cost|wait|seconds$"
    r"|(?<![a-z])(r?mse|mae|nll|ppl|bits|bpc|bpb|wer|fid|err)(?![a-z])"
)
_KNOWN = {
    -1: "loss|errors?|err|perplexity|ppl|cross_entropy|nll|r?mse|mae|bpc|bpb|wer|fid|cost"
    "|bits(?=_per_)|wait_share",
    1: r"accuracy|acc|top_?\d+|f1|auc|auroc|precision|recall|r2|exact_match|bleu|chrf|rouge_?l?"
    "|m?iou|dice|psnr|ssim|ndcg|mrr|reward|per_second",
}
_VARIANT = r"([_@-]?\d+|_micro|_macro|_score|_rate|_per_\w+)?"
_NEGATED = re.compile(r"(?<![a-z])(neg|negative|negated|minus|inv|inverse|no|non|not)(?![a-z])")


def split_direction(text: str) -> tuple[int | None, str]:
    """`min:wer` as `(-1, "wer")`, and `wer` as `(None, "wer")`."""
    sign = {"min:": -1, "max:": 1}.get(text[:4])
    return sign, text[4:] if sign else text


def stored_sign(metric: str) -> int:
    """What a bare name means in a stored run. Before release 0.3 any name could be bare."""
    return -1 if _LOOKS_LOWER.search(metric.lower()) else 1


def known_sign(metric: str) -> int | None:
    """None, unless the name, or a part of it between slashes, ends in that of a usual metric."""
    sign, name = stored_sign(metric), metric.lower()
    is_known = re.search(rf"(?<![a-z])({_KNOWN[sign]}){_VARIANT}(/|$)", name)
    return sign if is_known and not _NEGATED.search(name) else None
