"""What a name says about which side of a comparison it is on."""

import re

_BASELINE_WORDS = re.compile(
    r"(py)?torch|eager|ref(erence)?|nat?ive|base(line)?|cublas|cudnn|huggingface|hf|vanilla|original|old|before|sdpa"
    r"|aten|unfused|slow|loops?|looped|python"
)
_CANDIDATE_WORDS = re.compile(
    r"triton|custom|fused|fast|opt(imi[sz]ed)?|new|candidate|ours|my|kernel|solution|after|tuned|vectori[sz]ed"
)


def leaning(text: str | None) -> int:
    """1 if its words suggest a baseline, -1 a candidate."""
    words = {word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", text or "")}
    words |= set(re.findall(r"[a-z]+", (text or "").lower()))
    return any(map(_BASELINE_WORDS.fullmatch, words)) - any(map(_CANDIDATE_WORDS.fullmatch, words))
