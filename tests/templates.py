"""Chat templates in the shapes that real families use, with the text that each puts before a final reply."""

from tests import tiny

_EACH = "{% for m in messages %}"
TEMPLATES = {
    # A BOS, a default system turn, and trimmed contents.
    "llama3": "{{ bos_token }}{% if messages[0].role != 'system' %}<turn>system\n\n{{ today | default('Monday') }}<end>"
    "{% endif %}" + _EACH + "<turn>{{ m.role }}\n\n{{ m.content | trim }}<end>{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant\n\n{% endif %}",
    # Reasoning is split off, the final reply follows a thinking block, and the generation prompt opens one.
    "qwen3": _EACH + "<turn>{{ m.role }}\n{% set parts = m.content.split('</think>') %}"
    "{% if loop.last and m.role == 'assistant' %}<think>{{ parts[:-1] | join | replace('<think>', '') }}</think>\n\n"
    "{% endif %}{{ parts[-1].lstrip() }}<end>\n{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant\n<think>{% endif %}",
    # No system turn, and another name for the assistant.
    "gemma": "{{ bos_token }}" + _EACH + "{% if m.role == 'system' %}{{ raise_exception('No system role') }}{% endif %}"
    "<turn>{{ 'model' if m.role == 'assistant' else 'user' }}\n{{ m.content | trim }}<end>\n{% endfor %}"
    "{% if add_generation_prompt %}<turn>model\n{% endif %}",
    # Replies go in a channel, which the generation prompt leaves to the model.
    "gpt-oss": "<turn>system: reasoning is low<end>" + _EACH + "<turn>{{ m.role }}"
    "{{ '|final' if m.role == 'assistant' }}|\n{{ m.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant{% endif %}",
}
BEFORE_REPLY = {
    "llama3": "<s><turn>system\n\nMonday<end><turn>user\n\n{}<end><turn>assistant\n\n",
    "qwen3": "<turn>user\n{}<end>\n<turn>assistant\n<think></think>\n\n",
    "gemma": "<s><turn>user\n{}<end>\n<turn>model\n",
    "gpt-oss": "<turn>system: reasoning is low<end><turn>user|\n{}<end><turn>assistant|final|\n",
}


def tokenizer(shape):
    made = tiny.tokenizer(bos=True)
    made.chat_template = TEMPLATES[shape]
    return made


def chat(*contents, system=None):
    turns = [{"role": ("user", "assistant")[n % 2], "content": content} for n, content in enumerate(contents)]
    return [{"role": "system", "content": system}, *turns] if system else turns
