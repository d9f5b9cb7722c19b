"""`LLM`: the engine for scripts, with vLLM's interface."""

import itertools
import logging
import threading
import weakref
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any, NamedTuple

from tqdm.auto import tqdm

from nano_npu.config import EngineConfig
from nano_npu.engine import Engine
from nano_npu.logits.grammar import Grammar, PreparedGrammar
from nano_npu.logits.processors import find_processors
from nano_npu.model_config import ModelConfig
from nano_npu.models import find_family
from nano_npu.other_engines import translate
from nano_npu.request import Prompt, SamplingParams
from nano_npu.text.outputs import Completion, RequestOutput
from nano_npu.text.prompts import PromptBuilder
from nano_npu.text.tokenizer import Tokenizer
from nano_npu.workers.executor import RankExecutor
from nano_npu.workers.interrupt import DeferredInterrupt
from nano_npu.workers.process import start_logging

logger = logging.getLogger(__name__)

Params = SamplingParams | Sequence[SamplingParams] | None


class _Input(NamedTuple):
    """A prompt, with the text that its result reports."""

    text: str | None  # None if it was given as token ids
    prompt: Prompt


class LLM:
    """A loaded model. `options` are the fields of `EngineConfig`, or vLLM's or SGLang's names for them."""

    def __init__(
        self,
        model: Any,
        *,
        allowed_media_domains: Sequence[str] = (),
        chat_template: Any = None,
        **options: Any,
    ) -> None:
        if not isinstance(allowed_media_domains, list | tuple):
            raise ValueError(f"allowed_media_domains must be a list of hosts, not {allowed_media_domains!r}")
        config = EngineConfig.from_options(**translate({"model": model, **options}))
        model_config = _find_model(config)
        self.prompt_builder = PromptBuilder(
            model_config,
            config.max_image_tokens,
            allowed_media_domains,
            allow_paths=True,
            escape_special_tokens=config.escape_special_tokens,
        )
        self.tokenizer = self.prompt_builder.tokenizer  # a corrupt one fails now, before the weights load
        if chat_template is not None:
            self.tokenizer.use_chat_template(str(chat_template))
        self.engine = _start(config, model_config, serving=False)
        self.prompt_builder.max_model_len = self.engine.capacity.max_model_len
        self._release = weakref.finalize(self, self.engine.close)
        self._lock = threading.Lock()  # calls from several threads take turns
        self._request_ids = itertools.count()

    def generate(
        self, prompts: Any, sampling_params: Params = None, *, use_tqdm: bool = True
    ) -> list[RequestOutput]:
        """Continue one prompt or a list of them. The results come in the same order.

        A prompt is a string, or a dict with "prompt" or "prompt_token_ids" and perhaps "multi_modal_data".
        """
        inputs = [self._read_prompt(prompt) for prompt in _as_list(prompts)]
        return self._run(inputs, sampling_params, use_tqdm)

    def chat(
        self,
        messages: Any,
        sampling_params: Params = None,
        use_tqdm: bool = True,
        *,
        chat_template: str | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: list[dict[str, Any]] | None = None,
        chat_template_kwargs: dict[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Reply to one conversation, in OpenAI's format, or to a list of them."""
        inputs = []
        for conversation in _conversations(messages):
            chat = self.prompt_builder.render(
                conversation,
                tools,
                add_generation_prompt,
                chat_template_kwargs,
                chat_template=chat_template,
                continue_final_message=continue_final_message,
            )
            inputs.append(_Input(chat.text, self.prompt_builder.from_rendered(chat)))
        return self._run(inputs, sampling_params, use_tqdm)

    def get_tokenizer(self) -> Tokenizer:
        return self.tokenizer

    def get_default_sampling_params(self) -> SamplingParams:
        """What the model's generation_config.json recommends."""
        return SamplingParams(**self.engine.model_config.sampling_defaults)

    def reset_prefix_cache(self) -> bool:
        """Forget every cached prefix, so that the next prompts are computed in full."""
        with self._lock:
            return self.engine.reset_prefix_cache()

    def stats(self) -> dict[str, int]:
        return self.engine.stats()

    def close(self) -> None:
        """Release the devices and stop the other ranks."""
        with self._lock:
            self._release()

    def __enter__(self) -> "LLM":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _read_prompt(self, prompt: Any) -> _Input:
        fields = _prompt_fields(prompt)
        text = fields.get("prompt")
        images = _images_in(fields.get("multi_modal_data") or {})
        if "prompt_token_ids" in fields:
            return _Input(text, self.prompt_builder.from_ids(fields["prompt_token_ids"], images))
        return _Input(text, self.prompt_builder.from_text(fields["prompt"], images))

    def _params_for(self, given: Params, num_prompts: int) -> Sequence[SamplingParams]:
        """One `SamplingParams` for each prompt."""
        if given is None:
            given = self.get_default_sampling_params()
        if isinstance(given, SamplingParams):
            return [given] * num_prompts
        if not isinstance(given, list | tuple) or not all(isinstance(one, SamplingParams) for one in given):
            raise ValueError(f"sampling_params must be a SamplingParams or a list of them, not {given!r:.80}")
        if len(given) != num_prompts:
            raise ValueError(
                f"got {len(given)} sampling_params for {num_prompts} prompts; give one, or one each"
            )
        return given

    def _run(self, inputs: list[_Input], sampling_params: Params, use_tqdm: bool) -> list[RequestOutput]:
        """Add a request for each choice of each prompt, and step until all have ended."""
        prompts = [item.prompt for item in inputs]
        all_params = self._params_for(sampling_params, len(prompts))
        with self._lock:
            if not self._release.alive:
                raise ValueError("this LLM is closed; make a new one")
            for prompt, params in zip(prompts, all_params, strict=True):  # refuse before any has started
                self.engine.check([prompt], params)
                self.prompt_builder.check(params)

            all_choices: list[dict[int, Completion]] = []  # for each prompt, by request id
            running: dict[int, Completion] = {}
            with DeferredInterrupt() as interrupt:
                try:
                    for prompt, params in zip(prompts, all_params, strict=True):
                        all_choices.append(self._add_choices(prompt, params, running))
                    self._step_until_idle(running, interrupt, use_tqdm)
                finally:
                    for request_id in running:
                        self.engine.abort(request_id)
        return [_result(item.text, choices) for item, choices in zip(inputs, all_choices, strict=True)]

    def _add_choices(
        self, prompt: Prompt, params: SamplingParams, running: dict[int, Completion]
    ) -> dict[int, Completion]:
        """Add a prompt's `n` requests. Each enters `running` first, so that a failure aborts it too."""
        choices = {}
        for request_id in itertools.islice(self._request_ids, params.n):
            choices[request_id] = Completion(self.tokenizer, params, prompt.token_ids)
        running.update(choices)
        first_id = min(choices)
        self.engine.add_choices(first_id, [prompt], params)
        return choices

    def _step_until_idle(
        self, running: dict[int, Completion], interrupt: DeferredInterrupt, use_tqdm: bool
    ) -> None:
        """Requests leave `running` as they end."""
        with tqdm(total=len(running), desc="Generating", unit="request", disable=not use_tqdm) as progress:
            while self.engine.busy and not interrupt.is_pending:
                for update in self.engine.step():
                    completion = running.get(update.request_id)
                    if completion is None:  # a stop string ended it
                        continue
                    completion.feed(update)
                    if not completion.finish_reason:
                        continue
                    self.engine.abort(update.request_id)  # the engine does not see stop strings
                    del running[update.request_id]
                    progress.update()
                    if completion.error:
                        logger.warning("request %d failed: %s", update.request_id, completion.error)


# Starting an engine


def start_engine(config: EngineConfig, serving: bool = True) -> Engine:
    """Load a model on all its ranks. A server prepares for structured output at once, a script on demand."""
    return _start(config, _find_model(config), serving)


def _find_model(config: EngineConfig) -> ModelConfig:
    model_config = ModelConfig.of(config)
    find_family(model_config)  # first, since an unknown model also lacks the keys that we read
    return model_config


def _start(config: EngineConfig, model_config: ModelConfig, serving: bool) -> Engine:
    start_logging()
    config = replace(config, model=str(model_config.folder))
    processors = find_processors(config.logits_processors)
    processors.append(PreparedGrammar if serving else Grammar)  # last, so that nothing undoes its mask
    with ExitStack() as on_failure:
        executor = on_failure.enter_context(closing(RankExecutor(config, model_config, processors)))
        engine = Engine(config, model_config, executor)
        on_failure.pop_all()
    return engine


# From a script's arguments to prompts, and from completions to its results


def _as_list(one_or_many: Any) -> Sequence[Any]:
    if isinstance(one_or_many, list | tuple):
        return one_or_many
    return [one_or_many]


def _conversations(messages: Any) -> Sequence[Any]:
    """`messages` is one conversation, which is itself a list, or a list of them."""
    if isinstance(messages, list | tuple) and messages and isinstance(messages[0], list | tuple):
        return messages
    return [messages]


def _prompt_fields(prompt: Any) -> dict[str, Any]:
    """A prompt in its most general form, a dict."""
    if isinstance(prompt, str):
        return {"prompt": prompt}
    if isinstance(prompt, list):
        return {"prompt_token_ids": prompt}
    if isinstance(prompt, dict):
        keys = prompt.keys() - {"multi_modal_data"}
        if keys and keys <= {"prompt", "prompt_token_ids"}:
            return prompt
    raise ValueError(
        'a prompt must be a string, or a dict with "prompt" or "prompt_token_ids" and perhaps '
        f'"multi_modal_data", not {prompt!r:.80}'
    )


def _images_in(media: Any) -> Sequence[Any]:
    if not isinstance(media, dict) or media.keys() - {"image"}:
        raise ValueError(f'multi_modal_data takes only {{"image": ...}}, and no video; got {media!r:.80}')
    return _as_list(media.get("image", []))


def _result(text: str | None, choices: dict[int, Completion]) -> RequestOutput:
    request_id, first = next(iter(choices.items()))
    return RequestOutput(
        request_id=str(request_id),
        prompt=text,
        prompt_token_ids=list(first.prompt_token_ids),
        prompt_logprobs=first.with_texts(first.prompt_logprobs),
        outputs=[completion.output(index) for index, completion in enumerate(choices.values())],
        num_cached_tokens=first.num_cached_tokens,
    )
