"""Keeping tokens, keys and passwords out of what is quoted from a log or a command."""

import re

HIDDEN = "[hidden]"
_NAME = r"(?:token|secret|passw(?:or)?d|credentials?|authorization|api_?key|(?<![a-z])(?:key|auth|sig|signature))"
# Every repeat is bounded or starts at a word's edge, so the time is linear in the text.
_SECRETS = (
    r"()\b(?:hf_|api_org_|gh[pousr]_|github_pat_|glpat-|sk-|xox[a-z]-|wandb_v1_|AIza)(?=[\w-]{0,200}?[A-Z\d]|[a-z]{20})"
    r"[\w-]{8,}",
    r"()\b(?:AKIA|ASIA)[A-Z\d]{12,}",
    r"()\beyJ[\w.-]{16,}",
    r"()(?<![A-Za-z\d])[a-f\d]{40,}",  # Weights & Biases' keys have no prefix.
    r"(://)[^\s/@]{1,200}(?=@)",
    r"(?i)(\b(?:bearer|basic) {1,4})[\w.~+/=-]{8,}",
    rf"""(?i)({_NAME}["'\]]{{0,2}} {{0,4}}[=:] {{0,4}}["']?)(?!\$|\[hidden)[^\s"',;&)]{{4,}}""",
    rf"""(?i)(--[\w-]{{0,40}}{_NAME}["']?,? {{1,4}}["']?)(?![-$]|\[hidden)[^\s"']{{4,}}""",
    r"""(\blogin(?:\(["']| {1,4}(?=\S{20})))[^\s"']{8,}""",
    r"""(?i)(\b(?:token|key|password)(?: is)? ["']?)(?=[\w-]{0,60}\d)[\w-]{16,}""",
)


def scrub(text: str) -> str:
    for pattern in _SECRETS:
        text = re.sub(pattern, rf"\1{HIDDEN}", text)
    return text


def quoted(text: str, limit: int = 400) -> str:
    """One printable line. Secrets go before it is cut, since half of one would no longer be recognised."""
    line = "".join(filter(str.isprintable, " ".join(scrub(text[: 4 * limit]).split())))
    return line if len(line) <= limit else f"{line[:limit]}..."
