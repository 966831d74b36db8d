"""Keeping the secrets of a command line and its environment out of results and messages."""

import os
import re

HIDDEN = "***"
SHORTEST_SECRET = 8  # a shorter value of a variable would hide innocent words too
# By how it ends, so that --max_tokens and --tokenizer stay.
SECRET_NAME = (
    r"(?:[\w.-]*(?:secret|passw|passphrase|credential)[\w.-]*"
    r"|[\w.-]*(?:api_?key|access_?key|auth_?token|access_?token)"
    r"|(?:[\w.-]*[_.-])?(?:key|key_id|token|auth|authorization|pass|pat|sig|signature|dsn|webhook))"
)
VALUE = r"""(?:"(?:\\.|[^"\\])*"|'[^']*'|\\.|[^\s;&|"'\\])+"""
PATTERNS = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        r"(://)[^\s/]+(?=@)",
        r"""(\b(?:Bearer|Basic)\s+)[\w.~+/=-]{8,}""",
        rf"""((?<![\w.-]){SECRET_NAME}\\?["']?:\s*\\?["']?)[^\s"'\\,}}]+""",
        rf"((?<![\w.-]){SECRET_NAME}=){VALUE}",
        rf"((?<!\S)(?=-){SECRET_NAME}\s+)(?!--){VALUE}",
        rf"(\blogin\s+(?:--\S+\s+)*)(?!-){VALUE}",
        r"()\b(?:hf_[a-z0-9]{30,}|sk-[\w-]{20,}|gh[pousr]_\w{20,}|github_pat_\w+|(?-i:AKIA)\w{16}|xox[a-z]-[\w-]+)",
    )
]


def without_secrets(text: str) -> str:
    """Hides what is given under a secret's name, looks like a known token, or is the value of such a variable."""
    values = [value for name, value in os.environ.items() if re.fullmatch(SECRET_NAME, name, re.IGNORECASE)]
    for value in sorted(values, key=len, reverse=True):
        if len(value) >= SHORTEST_SECRET:
            text = text.replace(value, HIDDEN)
    for pattern in PATTERNS:
        text = pattern.sub(rf"\g<1>{HIDDEN}", text)
    return text
