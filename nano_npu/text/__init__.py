"""Strings, templates and pixels on one side; token ids on the other. Nothing here imports torch.

On the way in, start at `prompts`. It uses `messages` (with `template_traits` and `special_tokens`),
`tokenizer` (with `tokenizer_files` and `chat_templates`), `images` and `image_processor`.
`schemas` makes grammars for structured output.
On the way out, start at `outputs`, which uses `detokenizer`.
"""
