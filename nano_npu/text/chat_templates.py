"""Chat templates: where a model's folder keeps them, and rendering one in a sandbox."""

import json
from datetime import datetime
from functools import lru_cache
from pathlib import Path
from typing import Any, ClassVar, NoReturn

import jinja2.ext
import jinja2.sandbox

from nano_npu.model_config import read_json_if_present
from nano_npu.text.tokenizer_files import read_text

# To continue a final message, this is appended to it, and the rendered text is cut where it appears.
_END_MARK = "THE_FINAL_MESSAGE_ENDS_HERE"


def load_templates(folder: Path, tokenizer_config: dict[str, Any]) -> dict[str, str]:
    """The chat templates by name, from the newest of the three places that have held them."""
    paths = {path.stem: path for path in sorted(folder.glob("additional_chat_templates/*.jinja"))}
    if (folder / "chat_template.jinja").exists():
        paths["default"] = folder / "chat_template.jinja"
    if paths:
        return {name: read_text(path) for name, path in paths.items()}

    config = tokenizer_config | read_json_if_present(folder / "chat_template.json")
    saved = config.get("chat_template") or []
    if isinstance(saved, str):
        return {"default": saved}
    if isinstance(saved, dict):
        return saved
    return {entry["name"]: entry["template"] for entry in saved}


def render_continued(source: str, variables: dict[str, Any]) -> str:
    """The text as far as the end of the final message's content, for the model to go on with."""
    if variables["add_generation_prompt"]:
        raise ValueError("continue_final_message needs add_generation_prompt=False")
    *earlier, final = variables["messages"]
    content = final.get("content") or ""
    mark = f"{_END_MARK} "  # the space shows whether the template trims
    if isinstance(content, str):
        content += mark
    else:
        content = [*content, {"type": "text", "text": mark}]
    text = render_template(source, variables | {"messages": [*earlier, final | {"content": content}]})

    before, found, after = text.rpartition(_END_MARK)
    if not found:
        raise ValueError("the chat template leaves out the final message, so it cannot be continued")
    return before if after.startswith(" ") else before.rstrip()


def render_template(source: str, variables: dict[str, Any]) -> str:
    """Run a template. Raises ValueError however it fails."""
    try:
        return _compile(source).render(variables)
    except jinja2.TemplateSyntaxError as error:
        raise ValueError(f"the chat template is broken at line {error.lineno}: {error}") from error
    except Exception as error:  # a template is a program, and can fail in any way
        raise ValueError(f"the chat template cannot render these messages: {error}") from error


@lru_cache(maxsize=16)
def _compile(source: str) -> jinja2.Template:
    """Templates are written for transformers, so they get the settings and helpers that it gives them."""
    sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols]
    )
    sandbox.filters["tojson"] = _to_json
    sandbox.globals["raise_exception"] = _raise_exception
    sandbox.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    return sandbox.from_string(source)


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's text for training. Here it only renders its body."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Any) -> Any:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter sorts keys and escapes HTML, which no model was trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)
