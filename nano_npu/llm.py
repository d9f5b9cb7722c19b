"""`LLM`, the engine for scripts with vLLM's interface, and `start_engine`, which the server also uses."""

import itertools
import logging
import signal
import threading
import weakref
from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from tqdm.auto import tqdm

from nano_npu.checkpoint.files import save_pairs
from nano_npu.config import EngineConfig
from nano_npu.engine import Engine
from nano_npu.hub import with_folders
from nano_npu.logits import find_processors
from nano_npu.model_config import ModelConfig
from nano_npu.models import find_family
from nano_npu.other_engines import translate
from nano_npu.request import Prompt, SamplingParams
from nano_npu.text.grammar_processor import Grammar
from nano_npu.text.outputs import ChatParams, Completion, RequestOutput
from nano_npu.text.prompts import PromptBuilder
from nano_npu.text.tokenizer import Tokenizer
from nano_npu.workers.executor import Executor
from nano_npu.workers.process import start_logging
from nano_npu.workers.worker import Worker

logger = logging.getLogger(__name__)

Params = SamplingParams | Sequence[SamplingParams] | None

_Input = tuple[str | None, Prompt]  # the text that a result reports, or None for token ids, and its prompt


class DeferredInterrupt:
    """Delays a Ctrl-C until the `with` block ends, because an interrupted step would corrupt the engine.

    A second Ctrl-C is raised at once. If the program has its own SIGINT handler, nothing is delayed.
    """

    def __init__(self) -> None:
        self.is_pending = False
        on_main_thread = threading.current_thread() is threading.main_thread()
        self._defers = on_main_thread and signal.getsignal(signal.SIGINT) is signal.default_int_handler

    def __enter__(self) -> "DeferredInterrupt":
        if self._defers:
            signal.signal(signal.SIGINT, self._note)
        return self

    def __exit__(self, error_type: type | None, *_: object) -> None:
        if self._defers:
            signal.signal(signal.SIGINT, signal.default_int_handler)
        if self.is_pending and error_type is None:
            raise KeyboardInterrupt

    def _note(self, *_: object) -> None:
        self.is_pending = True
        signal.signal(signal.SIGINT, signal.default_int_handler)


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
        config = with_folders(EngineConfig.from_options(**translate({"model": model, **options})))
        model_config = ModelConfig.of(config)
        find_family(model_config)  # first, since an unknown model also lacks the keys that we read
        self.prompt_builder = PromptBuilder(
            model_config,
            config.max_image_tokens,
            allowed_media_domains,
            allow_paths=True,
            escape_special_tokens=config.escape_special_tokens,
            max_images=config.max_images,
        )
        self.tokenizer = self.prompt_builder.tokenizer  # a corrupt one fails now, before the weights load
        if chat_template is not None:
            self.tokenizer.use_chat_template(str(chat_template))
        self.engine = start_engine(config)
        self.prompt_builder.max_model_len = self.engine.capacity.max_model_len
        self._weights_config = self.engine.model_config  # of the weights that are loaded now
        self._release = weakref.finalize(self, self.engine.close)
        self._lock = threading.Lock()  # calls from several threads take turns
        self._request_ids = itertools.count()

    def generate(
        self, prompts: Any, sampling_params: Params = None, *, use_tqdm: bool = True
    ) -> list[RequestOutput]:
        """Continue one prompt or a list of them. The results come in the same order.

        A prompt is a string, or a dict with "prompt" or "prompt_token_ids" and perhaps "multi_modal_data"
        and "cache_salt".
        """
        inputs = _map_prompts(self._read_prompt, _as_list(prompts))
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

        def read(conversation: Any) -> _Input:
            chat = self.prompt_builder.render(
                conversation,
                tools,
                add_generation_prompt,
                chat_template_kwargs,
                chat_template=chat_template,
                continue_final_message=continue_final_message,
            )
            return chat.text, self.prompt_builder.from_rendered(chat)

        is_batch = isinstance(messages, list | tuple) and messages and isinstance(messages[0], list | tuple)
        inputs = _map_prompts(read, messages if is_batch else [messages])
        params = [
            ChatParams(**vars(given), begins_message=not continue_final_message)
            for given in self._params_for(sampling_params, len(inputs))
        ]
        return self._run(inputs, params, use_tqdm)

    def get_tokenizer(self) -> Tokenizer:
        return self.tokenizer

    def get_default_sampling_params(self) -> SamplingParams:
        """Return the sampling parameters that the model's generation_config.json recommends."""
        return SamplingParams(**self.engine.model_config.sampling_defaults)

    def reset_prefix_cache(self) -> bool:
        """Clear the prefix cache, so that the next prompts are computed in full."""
        with self._lock:
            return self.engine.reset_prefix_cache()

    def update_weights(self, source: Any) -> None:
        """Replace all the weights, and forget every cached prefix.

        `source` is a folder or hub name, or pairs of a checkpoint's name and a tensor, or a dict of those.
        Weights that do not fit the model are rejected before anything changes. A later failure, such as too
        little memory, closes this `LLM`.
        """
        engine = self.engine
        with self._lock, TemporaryDirectory(prefix="nano-npu-weights-") as scratch:
            config = replace(engine.config, revision=None, adapter=None, load_format="auto")
            if isinstance(source, str | Path):
                config = with_folders(replace(config, model=str(source)))
                model_config = ModelConfig.of(config)
            else:  # through files, so that each rank reads only its shards
                model_config = copy(self._weights_config)
                model_config.folder = Path(scratch)
                save_pairs(source, model_config.folder)

            with DeferredInterrupt():
                engine.step()  # collect what the last call left in flight, such as unused drafts
                engine.on_every_rank(Worker.check_weights, model_config, config.adapter)
                self._weights_config = model_config
                try:
                    engine.on_every_rank(Worker.reload)
                    engine.on_every_rank(Worker.recapture)
                    engine.reset_prefix_cache()
                except BaseException:
                    self._release()
                    raise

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
        fields = prompt
        if isinstance(prompt, str):
            fields = {"prompt": prompt}
        elif isinstance(prompt, list):
            fields = {"prompt_token_ids": prompt}
        keys = fields.keys() - {"multi_modal_data", "cache_salt"} if isinstance(fields, dict) else None
        if not keys or keys - {"prompt", "prompt_token_ids"}:
            raise ValueError(
                'a prompt must be a string, or a dict with "prompt" or "prompt_token_ids" and perhaps '
                f'"multi_modal_data" and "cache_salt", not {prompt!r:.80}'
            )

        media = fields.get("multi_modal_data") or {}
        if not isinstance(media, dict) or media.keys() - {"image"}:
            raise ValueError(f'multi_modal_data takes only {{"image": ...}}, and no video; got {media!r:.80}')
        images = _as_list(media.get("image", []))
        text = fields.get("prompt")
        if "prompt_token_ids" in fields:
            built = self.prompt_builder.from_ids(fields["prompt_token_ids"], images)
        else:
            built = self.prompt_builder.from_text(text, images)
        salt = fields.get("cache_salt") or ""
        if not isinstance(salt, str):
            raise ValueError(f"cache_salt must be a string, not {salt!r:.80}")
        return text, replace(built, cache_salt=salt.encode())

    def _check(self, work: tuple[_Input, SamplingParams]) -> None:
        (_, prompt), params = work
        self.engine.check([prompt], params)
        self.prompt_builder.check(params)

    def _params_for(self, given: Params, num_prompts: int) -> Sequence[SamplingParams]:
        """Return one `SamplingParams` for each prompt."""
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

    def _run(self, inputs: Sequence[_Input], sampling_params: Params, use_tqdm: bool) -> list[RequestOutput]:
        """Add a request for each choice of each prompt, and step until all have ended."""
        work = list(zip(inputs, self._params_for(sampling_params, len(inputs)), strict=True))
        with self._lock:
            if not self._release.alive:
                raise ValueError("this LLM is closed; make a new one")
            _map_prompts(self._check, work)  # reject bad input before any request starts

            started = []
            running: dict[int, Completion] = {}  # by request id
            with DeferredInterrupt() as interrupt:
                try:
                    for (text, prompt), params in work:
                        ids = list(itertools.islice(self._request_ids, params.n))
                        choices = [Completion(self.tokenizer, params, prompt.token_ids) for _ in ids]
                        running.update(zip(ids, choices, strict=True))  # first, so that a failure aborts them
                        self.engine.add_choices(ids[0], [prompt], params)
                        started.append((ids[0], text, choices))
                    self._step_until_idle(running, interrupt, use_tqdm)
                finally:
                    self.engine.abort(*running)
        return [_result(*each) for each in started]

    def _step_until_idle(
        self, running: dict[int, Completion], interrupt: DeferredInterrupt, use_tqdm: bool
    ) -> None:
        """Run steps until the engine is idle or Ctrl-C is pressed.

        Finished requests are removed from `running`.
        """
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


def start_engine(config: EngineConfig, grammar: type[Grammar] = Grammar) -> Engine:
    """Load a model on all its ranks. `config` must name local folders; see `hub.with_folders`."""
    start_logging()
    model_config = ModelConfig.of(config)
    # The grammar comes last, so that no other processor undoes its mask.
    executor = Executor(config, model_config, [*find_processors(config.logits_processors), grammar])
    try:
        return Engine(config, model_config, executor)
    except BaseException:
        executor.close()
        raise


# From a script's arguments to prompts, and from completions to its results


def _as_list(one_or_many: Any) -> Sequence[Any]:
    return one_or_many if isinstance(one_or_many, list | tuple) else [one_or_many]


def _map_prompts(function: Callable[[Any], Any], prompts: Sequence[Any]) -> list[Any]:
    """Return the function's result for each prompt. If there are several, an error names the prompt."""
    results = []
    try:
        for prompt in prompts:
            results.append(function(prompt))
    except ValueError as error:
        if len(prompts) == 1:
            raise
        raise ValueError(f"the prompt at index {len(results)}: {error}") from None
    return results


def _result(request_id: int, text: str | None, choices: list[Completion]) -> RequestOutput:
    first = choices[0]
    return RequestOutput(
        request_id=str(request_id),
        prompt=text,
        prompt_token_ids=list(first.prompt_token_ids),
        prompt_logprobs=first.with_texts(first.prompt_logprobs),
        outputs=[completion.output(index) for index, completion in enumerate(choices)],
        num_cached_tokens=first.num_cached_tokens,
    )
