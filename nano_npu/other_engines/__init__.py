"""vLLM's and SGLang's options, as ours. `table` lists them; `rules` and `drafts` carry meanings over."""

import logging
from typing import Any

from nano_npu.config import without_numpy
from nano_npu.other_engines import drafts, rules
from nano_npu.other_engines.table import REFUSED
from nano_npu.other_engines.translation import Translation

logger = logging.getLogger(__name__)

_RULES = (  # in order: each may read what those before it have set
    rules.aliases,
    rules.values,
    rules.switches,
    rules.model_files,
    rules.origins,
    rules.parsers,
    rules.layout,
    rules.whole_experts,
    rules.dispatch,
    rules.step_size,
    rules.cache_size,
    drafts.from_sglang,
    drafts.from_vllm,
    rules.graphs,
)


def translate(options: dict[str, Any], *, as_flags: bool = False, serving: bool = False) -> dict[str, Any]:
    """The same options in our spelling. Names that are ours, or nobody's, pass through."""
    translation = Translation(without_numpy(options), as_flags, serving)
    _refuse_what_we_lack(translation)
    for rule in _RULES:
        rule(translation)
    if translation.theirs:
        names = ", ".join(map(translation.spell, translation.theirs))
        logger.warning("accepted from another engine, with no effect here: %s", names)
    return translation.ours


def _refuse_what_we_lack(translation: Translation) -> None:
    for row in REFUSED:
        for name in row.names:
            if row.is_asked_for_by(translation.take(name)):
                translation.refuse(name, row.meaning.replace("`", ""))
