"""Chats, and chat templates in the styles of the common families of model."""

import json

_EACH = "{% for m in messages %}"
_PROMPT = "{% endfor %}{% if add_generation_prompt %}"
_CALLS = "{% for c in m.tool_calls or [] %}<call>{{ c.function | tojson }}</call>{% endfor %}"
TEMPLATES = {
    # Markers around each turn, a default system turn, and tools.
    "chatml": (
        "{% if messages[0].role != 'system' %}<|turn|>system\nBe brief.<|end|>\n{% endif %}"
        "{% if tools %}<|turn|>tools\n{{ tools | tojson }}<|end|>\n{% endif %}"
        f"{_EACH}<|turn|>{{{{ m.role }}}}\n{{{{ m.content }}}}{_CALLS}<|end|>\n"
        f"{_PROMPT}<|turn|>assistant\n{{% endif %}}"
    ),
    # Its own start token, headers, and trimmed text.
    "llama3": (
        f"{{{{ bos_token }}}}{_EACH}<|turn|>{{{{ m.role }}}}<|turn|>\n{{{{ m.content | trim }}}}"
        f"<|end|>{_PROMPT}<|turn|>assistant<|turn|>\n{{% endif %}}"
    ),
    # No prompt for generation, and only answers end with a marker.
    "mistral": (
        f"{{{{ bos_token }}}}{_EACH}{{% if m.role == 'assistant' %}} {{{{ m.content }}}}"
        "{{ eos_token }}{% else %}[INST] {{ m.content }} [/INST]{% endif %}{% endfor %}"
    ),
    # It renames the assistant, and refuses a system turn.
    "gemma": (
        f"{{{{ bos_token }}}}{_EACH}{{% if m.role == 'system' %}}"
        "{{ raise_exception('No system role') }}{% endif %}"
        "<|turn|>{{ m.role | replace('assistant', 'model') }}\n{{ m.content }}<|end|>\n"
        f"{_PROMPT}<|turn|>model\n{{% endif %}}"
    ),
    # EOS follows the last turn's own end.
    "phi3": (
        f"{_EACH}<{{{{ m.role }}}}>\n{{{{ m.content }}}}<|end|>\n"
        f"{_PROMPT}<assistant>\n{{% else %}}{{{{ eos_token }}}}{{% endif %}}"
    ),
}
COLOURS = {"sky": "blue", "grass": "green", "snow": "white", "coal": "black"}


def turns(*texts):
    """The user's and the assistant's, by turns."""
    return [{"role": ("user", "assistant")[n % 2], "content": one} for n, one in enumerate(texts)]


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path


def colours(path, count=40):
    """Questions of several lengths. The answer follows from the last word."""
    things = [*COLOURS] * count
    chats = (turns(f"{n}{' and' * (n % 5)} {things[n]}", COLOURS[things[n]]) for n in range(count))
    return write(path, ({"messages": one} for one in chats))
