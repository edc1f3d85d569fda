"""Checks vLLM's tool and reasoning parsers on real servers, each with a chat template of its kind.

python -m benchmarks.parsers [NAME ...]
"""

from __future__ import annotations

import json
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import harness
from harness.tiny.shared.text import text_config
from harness.tiny.shared.tokenizer import write_tokenizer
from harness.tiny.shared.weights import as_saved, save_weights, start_model

SMALL = "--dtype float32 --enforce-eager --kv-cache-memory-bytes 100000000 --gpu-memory-utilization 0.1"
TEMPLATE = """\
{{- '<s>' -}}
{%- if tools -%}{{- '### tools\\n' + tools | tojson + '</s>\\n' -}}{%- endif -%}
{%- for message in messages -%}
  {%- set calls = message.tool_calls | default([], true) | map(attribute='function') | list -%}
  {{- '### ' + message.role + '\\n' -}}
  {%- if message.role == 'assistant' -%}@TURN@{%- else -%}{{- message.content -}}{%- endif -%}
  {{- '</s>\\n' -}}
{%- endfor -%}
{%- if add_generation_prompt -%}
  {{- '### assistant\\n' + (@UNTHINKING@ if enable_thinking is false else @OPENING@) -}}
{%- endif -%}
"""
CONTENT = "{{ message.content or '' }}"
THOUGHT = "{{ message.reasoning_content or '' }}"
AS_JSON = '{"name": "{{ call.name }}", "arguments": {{ call.arguments | tojson }}}'
VALUE = "{{ value if value is string else value | tojson }}"
EACH_ARGUMENT = "{% for key, value in call.arguments | items %}"
COMMA = "{{ '' if loop.last else ', ' }}"
THINK, TOOL_CALL = ("<think>", "</think>"), ("<tool_call>", "</tool_call>")


def each_call(form: str) -> str:
    return "{% for call in calls %}" + form + "{% endfor %}"


def or_calls(form: str) -> str:
    return "{% if calls %}" + form + "{% else %}" + CONTENT + "{% endif %}"


XML = each_call(
    "<tool_call>\\n<function={{ call.name }}>\\n"
    f"{EACH_ARGUMENT}<parameter={{{{ key }}}}>\\n{VALUE}\\n</parameter>\\n{{% endfor %}}"
    "</function>\\n</tool_call>"
)


@dataclass(frozen=True)
class Dialect:
    tool_parser: str
    reasoning_parser: str
    turn: str
    """How the template writes an assistant's turn."""
    added: tuple[str, ...] = ()
    special: tuple[str, ...] = ()
    opening: str = ""
    unthinking: str | None = None
    """In place of `opening`, with thinking off."""
    turn_mark: str = "### "
    """A parser that looks for the end of the reasoning in the prompt stops at this."""

    def write(self, folder: Path) -> Path:
        folder.mkdir(parents=True)
        turn = self.turn.replace("\\n", "{{ '\\n' }}")
        template = TEMPLATE.replace("@TURN@", turn).replace("@OPENING@", json.dumps(self.opening))
        template = template.replace("@UNTHINKING@", json.dumps(self.unthinking or self.opening))
        template = template.replace("### ", self.turn_mark)
        vocabulary = write_tokenizer(folder, added=self.added, special=self.special, template=template)
        config = text_config("llama", vocabulary, max_position_embeddings=16384)
        save_weights(folder, as_saved(start_model(folder, config, vocabulary, 0)))
        return folder

    def line(self, folder: Path) -> str:
        """With no compiler, which vLLM would spend half a minute in."""
        flags = f"{SMALL} --enable-auto-tool-choice --tool-call-parser {self.tool_parser}"
        flags += f" --reasoning-parser {self.reasoning_parser}" if self.reasoning_parser else ""
        return f"TORCH_COMPILE_DISABLE=1 vllm serve {folder} {flags}"


DIALECTS = {
    "qwen3": Dialect(
        "hermes",
        "qwen3",
        "{% if loop.last or message.reasoning_content %}"
        f"<think>\\n{THOUGHT}\\n</think>\\n\\n{{% endif %}}{CONTENT}"
        + each_call(f"\\n<tool_call>\\n{AS_JSON}\\n</tool_call>"),
        (*THINK, *TOOL_CALL),
        ("<|im_start|>",),
        unthinking="<think>\n\n</think>\n\n",
        turn_mark="<|im_start|>",
    ),
    "r1": Dialect("qwen3_coder", "deepseek_r1", CONTENT + XML, (*THINK, *TOOL_CALL), opening="<think>\n"),
    "glm": Dialect(
        "glm47",
        "glm45",
        f"<think>{THOUGHT}</think>{CONTENT}"
        + each_call(
            f"<tool_call>{{{{ call.name }}}}{EACH_ARGUMENT}<arg_key>{{{{ key }}}}</arg_key>"
            f"<arg_value>{VALUE}</arg_value>{{% endfor %}}</tool_call>"
        ),
        (*THINK, *TOOL_CALL, "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
        opening="<think>",
        unthinking="<think></think>",
    ),
    "llama": Dialect(
        "llama3_json",
        "",
        or_calls("{% set call = calls[0] %}" + AS_JSON.replace('"arguments"', '"parameters"')),
        special=("<|python_tag|>",),
    ),
    "pythonic": Dialect(
        "pythonic",
        "",
        or_calls(
            "["
            + each_call(
                f"{{{{ call.name }}}}({EACH_ARGUMENT}{{{{ key }}}}="
                f"{{{{ value | tojson if value is string else value }}}}{COMMA}{{% endfor %}}){COMMA}"
            )
            + "]"
        ),
    ),
    "mistral": Dialect(
        "mistral",
        "",
        or_calls("[TOOL_CALLS][" + each_call(AS_JSON + COMMA) + "]"),
        special=("[TOOL_CALLS]",),
    ),
    "jamba": Dialect(
        "jamba",
        "",
        or_calls("<tool_calls>[" + each_call(AS_JSON + COMMA) + "]</tool_calls>"),
        ("<tool_calls>", "</tool_calls>"),
    ),
}


def main() -> None:
    with tempfile.TemporaryDirectory() as models:
        for name in sys.argv[1:] or DIALECTS:
            line = DIALECTS[name].line(DIALECTS[name].write(Path(models, name)))
            result = harness.check(serve=line, prompts=["Say something."])
            print(f"## {name}\n{result}", *(f.message for f in result.findings), sep="\n", flush=True)


if __name__ == "__main__":
    main()
