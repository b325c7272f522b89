"""Reads a batch's rows, padding and cache from the arguments of `forward` and `generate`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from steerwrap.models import internals
from steerwrap.models.decoder import Decoder
from steerwrap.models.errors import UnsupportedModelError
from steerwrap.runtime.positions import position_ids_of, require
from steerwrap.runtime.sinks import find_sinks
from vector_hub import SteeringError


@dataclass(frozen=True)
class Inputs:
    decoder: Decoder
    arguments: dict[str, Any]

    def _first(self, *names: str) -> Any:
        for name in names:
            if self.arguments.get(name) is not None:
                return self.arguments[name]
        return None

    def tokens(self) -> Tensor | None:
        """Whatever stands for the decoder's new tokens: `[rows, tokens, ...]`."""
        if self.decoder.is_encoder_decoder:
            found = self._first("decoder_input_ids", "decoder_inputs_embeds", "labels")
        else:
            own_names = self.arguments if self.decoder.config is None else ()  # a plain module's first argument
            found = self._first("inputs_embeds", "input_ids", "inputs", *own_names)
        return found if isinstance(found, Tensor) and found.ndim >= 2 else None

    def rows(self) -> int | None:
        found = self.tokens()
        if found is None:  # an encoder-decoder's `generate` may get the encoder's input alone
            found = self._first("inputs", "input_ids", "inputs_embeds", "input_features", "attention_mask")
        return len(found) if isinstance(found, Tensor) and found.ndim >= 2 else None

    def mask(self) -> Any:
        return self._first("decoder_attention_mask" if self.decoder.is_encoder_decoder else "attention_mask")

    def cache(self) -> Any:
        return self._first(*internals.ATTENTION_CACHE_KEYWORDS, *internals.RECURRENT_CACHE_KEYWORDS)

    def cached_tokens(self) -> Tensor | int:
        cache = self.cache()
        if cache is None:
            return 0
        if not hasattr(cache, "get_seq_length"):
            raise self.refusal("its cache doesn't count its tokens")
        # Recurrent layers may not count, so ask an attention layer if there is one.
        count: Tensor | int = cache.get_seq_length(internals.first_attention_layer(cache) or 0)
        return count

    def sinks(self, tokens: Tensor) -> Tensor:
        cache = self.cache()
        counts = cache is None or hasattr(cache, "get_seq_length")
        return find_sinks(tokens, self.cached_tokens() if counts else None, self.mask(), self._first("position_ids"))

    def columns(self) -> Tensor:
        """Each new token's index in the whole padded sequence."""
        tokens = self.tokens()
        if tokens is None:
            raise self.refusal("the call has no [batch, tokens] input")
        start = self.cached_tokens()
        start = start.to(tokens.device) if isinstance(start, Tensor) else start
        return torch.arange(tokens.shape[1], device=tokens.device) + start

    def forward_layout(self, prompt_lengths: Sequence[int] | Tensor | int | None) -> tuple[Tensor, Tensor]:
        """The new tokens' position ids `[rows, tokens]`, and the prompts' lengths `[rows, 1]`."""
        columns, mask, rows = self.columns(), self.mask(), self.rows() or 1
        if mask is None:
            given = self._first("position_ids")
            if given is not None and given.ndim == 2:
                require(given.diff() == 1, "Only positions='all' can steer packed sequences.")
            position_ids = columns.expand(rows, -1)
        elif isinstance(mask, Tensor) and mask.ndim == 2:
            require(
                self.cached_tokens() + len(columns) <= mask.shape[1],
                "To place these positions, attention_mask must cover the cached tokens too.",
            )
            position_ids = position_ids_of(mask.to(columns.device))[:, columns]
        else:
            raise self.refusal("the attention mask isn't [batch, tokens]")
        if prompt_lengths is None:
            require(
                self.cached_tokens() == 0,
                "With a filled cache, these positions need prompt_lengths=: each row's real prompt tokens.",
            )
            return position_ids, position_ids.amax(1, keepdim=True) + 1
        lengths = torch.as_tensor(prompt_lengths)
        if lengths.shape not in ((), (rows,)) or lengths.is_floating_point():
            raise SteeringError(f"prompt_lengths must be one integer, or one for each of the {rows} rows.")
        require(lengths >= 1, "prompt_lengths must be 1 or more.")
        return position_ids, lengths.to(position_ids.device).expand(rows)[:, None]

    def generate_layout(self) -> tuple[Tensor, Tensor]:
        """As `forward_layout`, for the whole prompt and one more column that stands for every new token."""
        if self.option("guidance_scale") not in (None, 1) or self.option("token_healing"):
            raise self.refusal("guidance_scale and token_healing run the model on other prompts")
        mask = self._decoder_prompt_mask() if self.decoder.is_encoder_decoder else self._prompt_mask()
        position_ids = position_ids_of(torch.nn.functional.pad(mask.long(), (0, 1), value=1))
        return position_ids, position_ids[:, -1:]

    def prompt_columns(self) -> int | None:
        """The padded length of `generate`'s prompts, where it's plain to see."""
        tokens, mask = self.tokens(), self.mask()
        if tokens is None or self.decoder.is_encoder_decoder:
            return None
        return max(tokens.shape[1], mask.shape[-1] if isinstance(mask, Tensor) else 0)

    def prompt_ids(self, columns: int) -> Tensor:
        """The call's token ids, as the last of this many columns. The others, which only a cache holds, are -1."""
        ids = self.tokens()
        if self.decoder.is_encoder_decoder or ids is None or ids.ndim != 2 or ids.is_floating_point():
            raise UnsupportedModelError("A gate needs input_ids, in a decoder-only model, to find the user's turn.")
        return torch.nn.functional.pad(ids, (columns - ids.shape[1], 0), value=-1)

    def check_one_token_a_pass(self, feature: str) -> None:
        for name in ("assistant_model", "prompt_lookup_num_tokens", "assistant_early_exit"):
            if self.option(name) is not None:
                raise UnsupportedModelError(f"{feature} can't follow drafted tokens. Leave out {name}.")

    def end_tokens(self) -> list[int]:
        """Those that `generate` writes at, and after, the end of a reply."""
        ends, pad = self.option("eos_token_id"), self.option("pad_token_id")
        if ends is None:
            return []
        return [*torch.as_tensor(ends).flatten().tolist(), *([] if pad is None else [int(pad)])]

    def option(self, name: str) -> Any:
        """A generation setting: from the keywords, the given config or the model's, in that order."""
        configs = (self._first("generation_config"), getattr(self.decoder.root, "generation_config", None))
        values = (self._first(name), *(getattr(config, name, None) for config in configs))
        return next((value for value in values if value is not None), None)

    def refusal(self, reason: str) -> UnsupportedModelError:
        return UnsupportedModelError(
            f"Only positions='all', with no gate, can steer {self.decoder.name} here: {reason}."
        )

    def _prompt_mask(self) -> Tensor:
        tokens, mask = self.tokens(), self.mask()
        if isinstance(mask, Tensor):
            return mask
        if tokens is None:
            return torch.ones(self.rows() or 1, 1)  # `generate` starts from the BOS token
        pad, ends = self.option("pad_token_id"), self.option("eos_token_id")
        if tokens.ndim == 2 and pad is not None and (ends is None or pad not in torch.as_tensor(ends)):
            return tokens.ne(pad)  # the mask that `generate` infers
        return tokens.new_ones(tokens.shape[:2])

    def _decoder_prompt_mask(self) -> Tensor:
        from transformers import GenerationMixin

        if getattr(type(self.decoder.root), "generate", None) is not GenerationMixin.generate:
            raise self.refusal("its own `generate` builds the decoder's prompt")
        tokens, mask = self._first("decoder_input_ids"), self.mask()
        if tokens is None:
            return torch.ones(self.rows() or 1, 1)
        start = self.option("decoder_start_token_id")
        start = torch.as_tensor(self.option("bos_token_id") if start is None else start, device=tokens.device)
        missing = int((tokens[:, 0] != start).all())  # `generate` puts the start token in front
        return torch.nn.functional.pad(torch.ones_like(tokens) if mask is None else mask, (missing, 0), value=1)
