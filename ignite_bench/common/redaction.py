"""Keeping the secrets of a command line and its environment out of results and messages."""

import os
import re

HIDDEN = "***"
SHORTEST_SECRET = 8  # a shorter value of a variable would hide innocent words too
PASSWORDS = re.compile("secret|passw|passphrase|credential|(^| )pwd( |$)")
# Among a name's words. --max_tokens, --tokenizer and --sort_key are none.
TOKENS = re.compile(
    r"token( |$)|(api|access|private|licen[sc]e|wandb|hub|comet) ?keys?( |$)|^(key|pass)$"
    r"|(^| )(auth|authorization|pat|sig|signature|dsn|webhook)$"
)
NAME = r"""(?<![\w.-])(?P<name>[\w.-]+)"""
QUOTED = r""""(?:\\.|[^"\\])*"|'[^']*'"""
VALUE = rf"""(?P<value>(?:{QUOTED}|\\.|[^\s;&|"'\\])+)"""
# Each looks ahead only, so that one pair may stand within the value of another.
PAIRS = [
    re.compile(rf"(?={pattern})")
    for pattern in (
        rf"{NAME}={VALUE}",
        rf"""{NAME}\\?["']?:\s*(?P<value>{QUOTED}|\\".*?\\"|[^\s"',}}]+)""",
        rf"""(?=-|[A-Z]+\.){NAME}["']?\s+(?!--){VALUE}""",
    )
]
KNOWN = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        r"(://)(?:[^\s/:]+:(?!\d+/)\S+|[^\s/]+)(?=@)",
        r"(\b(?:Bearer|Basic)\s+)[\w.~+/=-]{8,}",
        rf"(\blogin\s+(?:--\S+\s+)*)(?!-){VALUE}",
        r"()\b(?:hf_[a-z0-9]{30,}|sk-[\w-]{20,}|gh[pousr]_\w{20,}|github_pat_\w+|(?-i:AKIA)\w{16}|xox[a-z]-[\w-]+)",
    )
]


def without_secrets(text: str) -> str:
    """Hides what is given under a secret's name, looks like a known token, or is the value of such a variable."""
    text = re.sub(r"[ \t]*\\\n\s*", " ", text)  # a line that goes on
    values = [value for name, value in os.environ.items() if _is_secret(name, value) and not name.endswith("PWD")]
    for value in sorted(values, key=len, reverse=True):
        if len(value) >= SHORTEST_SECRET:
            text = text.replace(value, HIDDEN)
    for pattern in KNOWN:
        text = pattern.sub(rf"\g<1>{HIDDEN}", text)
    for pattern in PAIRS:
        spans = [found.span("value") for found in pattern.finditer(text) if _is_secret(found["name"], found["value"])]
        outermost = [span for span in spans if not any(start < span[0] < end for start, end in spans)]
        for start, end in reversed(outermost):
            text = text[:start] + HIDDEN + text[end:]
    return text


def _is_secret(name: str, value: str) -> bool:
    words = " ".join(re.findall("[A-Z]+(?![a-z])|[A-Za-z][a-z]*", name)).lower()
    if PASSWORDS.search(words):
        return True
    if re.fullmatch(r"-?[\d.]{1,7}|true|false|none", value, re.IGNORECASE):
        return False
    looks_random = len(value) >= 16 and bool(re.search(r"\d", value))
    return bool(TOKENS.search(words) or (re.search(r"(key|pass)s?( |$)", words) and (name.isupper() or looks_random)))
