"""Renders chats with a tokenizer's template, and finds a message's content in the result."""

import re
from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

from steerwrap.data.texts import Chat, message, shared_length
from vector_hub import SteeringError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

TemplateOptions = Mapping[str, Any]

_MARK = "\ue000"  # private use, so no template writes it


class ChatTemplate:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, options: TemplateOptions | None) -> None:
        self.tokenizer = tokenizer
        self.exists = bool(getattr(tokenizer, "chat_template", None))
        self.options = dict(options or {})
        if self.options and not self.exists:
            raise SteeringError("chat_template_kwargs was given, but the tokenizer has no chat template.")
        if reserved := self.options.keys() & {"tokenize", "add_generation_prompt", "continue_final_message"}:
            raise SteeringError(f"chat_template_kwargs can't set {sorted(reserved)}, which steerwrap sets itself.")

    @cached_property
    def has_system_turn(self) -> bool:
        """Some templates refuse one, and some drop it."""
        try:
            return _MARK in self.render([message("system", _MARK), message("user", "Hi")], add_generation_prompt=True)
        except SteeringError:
            return False

    def render(self, chat: Chat, *, add_generation_prompt: bool = False) -> str:
        from jinja2 import TemplateError

        if not self.exists:
            raise SteeringError("The data holds chats, but the tokenizer has no chat template. Pass strings.")
        try:
            rendered = self.tokenizer.apply_chat_template(
                list(chat), tokenize=False, add_generation_prompt=add_generation_prompt, **self.options
            )
        except TemplateError as error:
            raise SteeringError(f"The chat template refuses a chat: {error}") from error
        return str(rendered)

    def final_content(self, chat: Chat, upto: int | None = None) -> tuple[str, int, int]:
        """The rendered chat, and the offsets there of the final message's content, less any reasoning that opens it.

        `upto` ends the content after that many of its characters.
        """
        *earlier, final = chat
        content = final["content"]
        reasoning = re.match(r".*</think>\s*(?=\S)", content, re.DOTALL) if final["role"] == "assistant" else None
        begin, end = reasoning.end() if reasoning else 0, len(content) if upto is None else upto
        marked_content = content[:begin] + _MARK + content[begin:end] + _MARK + content[end:]
        whole, marked = self.render(chat), self.render([*earlier, final | {"content": marked_content}])
        if _MARK not in marked:
            raise SteeringError(f"The chat template leaves out a final {final['role']!r} message.")
        # Templates trim and rearrange, so the content is found as what differs between the two renderings.
        before = shared_length([whole, marked])
        after = shared_length([whole[::-1], marked[::-1]])
        return whole, before, len(whole) - after

    def before_answer(self, chat: Chat) -> str:
        """The prompt after which the model writes its answer. On a thinking model, that's past the reasoning."""
        prompt = self.render(chat, add_generation_prompt=True)
        if chat[-1]["role"] == "assistant":
            return prompt
        whole, begin, _ = self.final_content([*chat, message("assistant", "Hello")])
        # A space before the answer belongs to its first token.
        return prompt if whole[:begin].rstrip() == prompt.rstrip() else whole[:begin]
