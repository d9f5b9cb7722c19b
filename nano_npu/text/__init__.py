"""Strings, templates and pixels on one side; token ids on the other. Nothing here imports torch.

On the way in, start at `prompts`. It uses `messages` (with `template_traits` and `special_tokens`),
`tokenizer` (with `tokenizer_files` and `chat_templates`), `images` and `image_processor`.
For structured output, start at `grammars`, which uses `schemas` (with `schema_parts` and `string_formats`).
On the way out, start at `outputs`, which uses `detokenizer`.
"""
