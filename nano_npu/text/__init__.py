"""Converts text, chats and images to token ids, and back. Only `grammar_processor` imports torch.

For input, start at `prompts`. It uses `messages`, `special_tokens`, `tokenizer`, `chat_templates`, `images`
and `image_processor`. For output, see `outputs`.

For structured output, start at `grammars`, which uses `schemas`. `grammar_processor` applies the masks.
"""
