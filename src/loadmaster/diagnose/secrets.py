"""Keeping tokens, keys and passwords out of what is quoted from a log or a command."""

import re

HIDDEN = "[hidden]"
_SURE_NAME = r"(?:(?:hf|hub|auth|access|api|wandb|github)[_-]?(?:token|key)|(?<![a-z][_-])\btoken|secret|passw(?:or)?d)"
_LIKELY_NAME = r"(?:token|credentials?|authorization|(?<![a-z])(?:key|auth|sig|signature))"


def _values_of(name: str) -> tuple[str, str]:
    return (
        rf"""(?i)({name}["'\]]{{0,2}} {{0,4}}[=:] {{0,4}}["']?)(?!\$|\[hidden)[^\s"',;&)]{{4,}}""",
        rf"""(?i)(--[\w-]{{0,40}}?{name}["']?,? {{1,4}}["']?)(?![-$]|\[hidden)[^\s"']{{4,}}""",
    )


# The first group of each pattern is kept. Every repeat is bounded or starts at a word's edge, so the time is linear.
_SURE = (
    r"()\b(?:hf_|api_org_|gh[pousr]_|glpat-|AIza)(?=[\w-]{0,200}?(?:[A-Z]|[a-z\d]{20}))[\w-]{8,}",
    r"()\b(?:github_pat_|wandb_v1_|sk-|xox[a-z]-)[\w-]{16,}",
    r"()\b(?:AKIA|ASIA)[A-Z\d]{12,}",
    r"()\beyJ[\w-]{10,}\.[\w.-]{10,}",
    r"(://)[^\s/@]{1,200}(?=@)",
    *_values_of(_SURE_NAME),
)
_LIKELY = (
    r"()(?<![A-Za-z\d])[a-f\d]{40,}",  # Weights & Biases' keys look like any hash.
    r"(?i)(\b(?:bearer|basic) {1,4})[\w.~+/=-]{8,}",
    *_values_of(_LIKELY_NAME),
    r"""(\blogin(?:\(["']| {1,4}(?=\S{20})))[^\s"']{8,}""",
    r"""(?i)(\b(?:token|key|password)(?: is)? ["']?)(?=[\w-]{0,60}\d)[\w-]{16,}""",
)


def scrub(text: str, only_sure: bool = False) -> str:
    """Hide secrets. `only_sure` is for a command that must still run, where a hash or `--pad_token` is none."""
    for pattern in _SURE if only_sure else (*_SURE, *_LIKELY):
        text = re.sub(pattern, rf"\1{HIDDEN}", text)
    return text


def quoted(text: str, limit: int = 400) -> str:
    """Make one printable line. Secrets go before it is cut, since half of one would no longer be recognised."""
    line = "".join(filter(str.isprintable, " ".join(scrub(text[: 4 * limit]).split())))
    return line if len(line) <= limit else f"{line[:limit]}..."
