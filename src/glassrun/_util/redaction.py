"""Takes secrets out of what is stored, logged or shown. It knows them by name and by form.

    redacted({"api_key": "abc", "db": "postgresql://me:abc@host/x", "pad_token": "<pad>"})

Whatever writes the user's settings or words somewhere passes them through `redacted`. Redacting
twice changes nothing more, so a stored value can be compared with one that is given again.
"""

import functools
import re
from collections.abc import Mapping
from typing import Any

REDACTED = "***redacted***"

# These match the end of a name, once that is spelt in snake case.
_PASSWORD = re.compile(
    r"(pass(word|wd|phrase|code)s?|(^|_)(pwd?)|(^|db_?|smtp_|user_|admin_|sql_|redis_)pass)$"
)
_CREDENTIAL = re.compile(
    r"(secrets?|credentials?|(^|_)(creds|o?auth|authorization|cookies?|bearer|jwt|pat|sas)"
    r"|(api|access|auth|bearer|refresh|session)_?tokens?|access_?key_?id"
    r"|(api|access|secret|private|auth|account|license|encryption|signing|master|subscription"
    r"|client|service|(^|_)(app|ssh|hf)|wandb|openai|anthropic|comet|aws|azure)_?keys?)$"
)
_OF_A_VOCABULARY = re.compile(
    r"(^|_)(pad|padding|[bes]os|eo[dt]|unk|unknown|oov|sep|separator|cls|class|mask|start|begin"
    r"|end|stop|special|blank|null|newline|space|delimiter|prefix|suffix|middle|prompt|image|audio"
    r"|video|lang|language|task|first|last|next|new|target|label|per|by|placeholder|sentinel"
    r"|think|answer|query|register|filler|pause|pooling|split|boundary)_?token$"
)
# Most keys are those of a dictionary or a table, so under these names the value decides.
_DOUBTFUL = re.compile(
    r"key$|(^|_)(password|secret|token|api_?key)_(?!.*(path|file|dir|hash|sha|digest))"
)
_VARIANT = re.compile(r"(_?\d++|_(prod|dev|test|staging|old|new|value|str|json|base|b))+$")
_PLAIN_VALUE = re.compile(r"\.*|true|false|none|null|-?\d*\.\d+|-?\d{1,3}|<\S*>|\[[a-z]+\]", re.I)
_RANDOM_VALUE = re.compile(r"(?=.*\d.*\d)(?=.*[a-z])[\w+/=-]*[a-z\d]{16}[\w+/=-]*", re.I)

_TOKEN = re.compile(
    r"(?<![A-Za-z\d])(hf_[A-Za-z\d]{30,}|gh[pousr]_[A-Za-z\d]{30,}|github_pat_\w{30,}"
    r"|glpat-[\w-]{20,}|sk-(?:ant|proj)-[\w-]{20,}|sk-[A-Za-z\d]{20,}|[sr]k_(?:live|test)_\w{16,}"
    r"|xox[a-z]-[\w-]{10,}|A[KS]IA[A-Z\d]{16}|AIza[\w-]{35}|ya29\.[\w.-]{20,}|dapi[a-f\d]{32}"
    r"|pypi-AgE[\w-]{30,}|npm_[A-Za-z\d]{36}|wandb_v1_\w{30,}"
    r"|(?<![_-])eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*)"
    r"|-----BEGIN [A-Z ]*PRIVATE KEY-----(?s:.*?)(-----END [A-Z ]*KEY-----|\Z)"
)
_PASSWORD_THEN_HOST = r"(?:[^\s/?#'\"]*|(?!\d+[/?#,])[^\s@]{0,200}+)(?=@)"
_LOGIN = re.compile(
    r"((?<![\w-])(?:-u|--[a-z-]*user|--login)[ =]['\"]?[a-z][\w.@-]*:)(?!//)[^\s'\"]+"
)
# The secret follows the first group. pathlib may have dropped one of a URL's slashes.
_FORMS = [
    re.compile(pattern, re.I)
    for pattern in (
        _LOGIN.pattern,
        # There the user's name may be a token too.
        rf"((?:https?|s3a?)://?)(?:[^\s/:@\[]*:{_PASSWORD_THEN_HOST}|[^\s/?#:@'\",]+(?=@))",
        rf"(\w\w://?[^\s/:\[]*:){_PASSWORD_THEN_HOST}",
        r"(\w\w://[\w.-]*:)(?=\d*[a-z])[\w%+=.~-]{16,}$",  # It was cut short before its host.
        r"((?<![\w/:.-])[\w.-]++:)[^\s/:@]+(?=@(?:tcp\(|(?!sha256)[a-z][\w.-]*[:/]))",
        r"(authorization['\"]?\s*[:=]\s*['\"]?(?:bearer|basic|token|api-?key)\s+)[^\s'\",]+",
        r"(\bbearer\s+)(?=[a-z.]*[\d_=-]|(?-i:.[a-z]*[A-Z])|[a-z]{20})[\w.~+/=-]{6,}",
        r"(hooks\.slack\.com/\w+/|discord(?:app)?\.com/api/webhooks/)[\w/-]+",
    )
]
_QUERY = re.compile(r"\?[\w.%-]+=[^\s'\"#,]*")
_PARAMETER = re.compile(r"(?<=[?&;])([\w.%-]+)=[^&;]*?(?=[&;]|[.:)]?$)")
_SIGNATURE = re.compile(r"(.*[_-])?(sig|signature|hmac)|key|code|googleaccessid", re.I)
# A new signature comes with new values of these, and is no other file for that.
_VALIDITY = re.compile(r"x-\w+-(date|expires)|expires|policy|key-pair-id|s[et]|sk[a-z]+", re.I)

_NAME = re.compile(
    r"(?<![\w.-])(?:(?P<flag>--?[a-z][\w.-]*+) +(?!-)"
    r"|(?P<name>[\w.-]++)(?P<sign>\\?['\"]?(?: ?= ?|: *| *\| *)))",
    re.I,
)
_VALUE = re.compile(
    r"(?:(?:bearer|basic|token) +)?(?P<bare>(?:(?![,;&][\w.-]+=)[^\s'\"|])*[^\s'\"|,;&)}])", re.I
)
_ENCLOSED = re.compile(r"""\\?(["'])(?:\\.|.)*?(?=\\?\1)|\[[^\]]*|\{[^}]*""")
_ARGUMENT_LISTS = ("command", "argv", "args", "opts", "overrides")
_ASSIGNMENT = re.compile(r"([+~]*[\w.-]+)=(.*?)((?:[,;&] ?[\w. -]+=.*)?)", re.DOTALL)


def redacted(value: Any, name: str = "") -> Any:
    """`value` without its secrets, through any mappings and lists. `name` is what it is called."""
    if isinstance(value, Mapping):
        # All that is filed under a name such as `credentials` is secret.
        is_vault = _is_secret(name, "any")
        return {redacted(k): redacted(v, name if is_vault else str(k)) for k, v in value.items()}
    if isinstance(value, list | tuple):
        befores = [None, *value]
        items = [_item(one, before, name) for one, before in zip(value, befores, strict=False)]
        return items if isinstance(value, list) else tuple(items)
    # TensorBoard keeps every number as a float.
    is_whole = isinstance(value, float) and value.is_integer()
    if is_whole and _is_secret(name, str(int(value))):
        return REDACTED
    if isinstance(value, str | int) and _is_secret(name, str(value)):
        return REDACTED
    if not isinstance(value, str):
        return value
    return _short_text(value) if len(value) < 200 else _text(value)


def is_redacted(value: Any) -> bool:
    """Whether a secret has been taken out of any part of `value`."""
    return REDACTED in str(value)


def _is_secret(name: str, value: str) -> bool:
    value = value.strip("'\"")
    if not name or _PLAIN_VALUE.fullmatch(value):
        return False
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|\W+", "_", name[-100:]).lower().strip("_")
    words = _VARIANT.sub("", words)
    if _PASSWORD.search(words):
        return True
    if value.isdigit() and len(value) < 8:  # It counts something, or is a token's number.
        return False
    if _CREDENTIAL.search(words):
        return True
    if words.endswith("token"):
        return not _OF_A_VOCABULARY.search(words)
    return bool(_DOUBTFUL.search(words)) and _looks_random(value)


def _looks_random(value: str) -> bool:
    return bool(_RANDOM_VALUE.fullmatch(value[:200]))


def _item(value: Any, before: Any, name: str) -> Any:
    """A list may be a command's arguments, where a value is a whole item, spaces and all."""
    if isinstance(value, str):
        if isinstance(before, str) and _is_value_of(before, value, name):
            if _is_secret_flag(before, value):
                return REDACTED
            if login := _LOGIN.match(f"{before} {value}"):
                return login[1].removeprefix(f"{before} ") + REDACTED
        if (found := _ASSIGNMENT.fullmatch(value)) and _is_secret_flag(found[1], found[2]):
            return redacted(f"{found[1]}={REDACTED}{found[3]}", name)
    return redacted(value, name)


def _is_value_of(before: str, value: str, name: str) -> bool:
    """Neighbours in the list `name` may as well be two columns or two classes."""
    if value.startswith("--") or not re.fullmatch(r"[\w.-]+", before):
        return False
    is_override = name in _ARGUMENT_LISTS and ("." in before or before.isupper())
    return before.startswith("-") or is_override or _looks_random(value)


def _is_secret_flag(flag: str, value: str) -> bool:
    return _is_secret("api_key" if flag == "--key" else flag, value)


def _text(text: str) -> str:
    text = _TOKEN.sub(REDACTED, text)
    for form in _FORMS:
        text = form.sub(rf"\1{REDACTED}", text)
    return _named_values(_QUERY.sub(_query, text))


# Each start and each save meets the same names and values.
_short_text = functools.lru_cache(4096, typed=True)(_text)


def _query(found: re.Match[str]) -> str:
    def is_secret(parameter: re.Match[str]) -> bool:
        name, _, value = parameter[0].partition("=")
        return bool(_SIGNATURE.fullmatch(name)) or _is_secret(name, value)

    def replace(parameter: re.Match[str]) -> str:
        hidden = is_secret(parameter) or _VALIDITY.fullmatch(parameter[1])
        return f"{parameter[1]}={REDACTED}" if hidden else parameter[0]

    is_signed = any(map(is_secret, _PARAMETER.finditer(found[0])))
    return _PARAMETER.sub(replace, found[0]) if is_signed else found[0]


def _named_values(text: str) -> str:
    """`name=value`, `--name value`, `"name": "value"` and a table's `| name | value |`."""
    pieces, done = [], 0
    for found in _NAME.finditer(text):
        name, start = found["flag"] or found["name"], found.end()
        # In "an unknown token: x" or "runs/secret: no such file", the colon is a sentence's.
        is_prose = (found["sign"] or "").strip() == ":" and (
            text[found.start() - 1 : found.start()] in ("/", "\\")
            or (name.isalpha() and not re.search("password|authorization|cookie|key", name, re.I))
        )
        if found.start() < done or is_prose or not _is_secret(name, "0123456789abcdef"):
            continue
        if enclosed := _ENCLOSED.match(text, start):
            start, end = max(start + 1, enclosed.end(1)), enclosed.end()
            value = enclosed[0] + "]" if enclosed[0][0] == "[" else text[start:end]
        elif bare := _VALUE.match(text, start):
            (start, end), value = bare.span("bare"), bare["bare"]
        else:
            continue
        if _is_secret(name, value) and not re.fullmatch(rf"{re.escape(REDACTED)}\W*", value):
            pieces += [text[done:start], REDACTED]
            done = end
    return "".join([*pieces, text[done:]])
