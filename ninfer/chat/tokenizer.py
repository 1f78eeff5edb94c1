"""Tokenizes and detokenizes, and keeps control tokens apart from user text that only spells them."""

import json
import re
import secrets
from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import tokenizers
from tokenizers import pre_tokenizers

from ninfer.chat.resources import damaged, json_resource, text_resource
from ninfer.checkpoint import Checkpoint
from ninfer.errors import CheckpointError, PromptError

# This breaks up a control token's spelling on its way through a template. Valid text never holds a lone surrogate.
QUOTE = "\udfff"

_TAG = re.compile(r"<.+>|\[.+\]")
_BYTE_TOKEN = re.compile("<0x([0-9A-F]{2})>")
_NAMED_TOKENS = ("bos_token", "eos_token", "pad_token", "unk_token")

# The pre-tokenizers of Qwen3.5, Qwen2 and Llama 3. BPE never merges across their matches, they never look behind, and
# at a _WORD_START one match ends whatever follows: a run of letters or digits, or the last line break of a blank run.
_WORD_PATTERNS = {
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?" + middle + r"+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    for middle in (
        r"[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]",
        r"\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]",
        r"\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]",
    )
}
_WORD_START = re.compile(r"[A-Za-z0-9](?= )|\n(?=[ \t]{0,64}[!-~\u4e00-\u9fff])")


@attrs.frozen
class AddedToken:
    """A token that is matched whole, before the text is split."""

    text: str
    special: bool  # never shown to the user
    lstrip: bool = False  # swallows the white space before it
    rstrip: bool = False

    @property
    def is_control(self) -> bool:
        """Qwen does not flag <think> or <tool_call> as special, but they steer the model all the same."""
        return self.special or bool(_TAG.fullmatch(self.text))


class Tokenizer:
    """A checkpoint's byte-level or SentencePiece-style BPE tokenizer. It is thread-safe."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        config = json_resource(checkpoint, "tokenizer_config.json")
        self._library = _load(checkpoint)
        self._added = {
            token_id: AddedToken(token.content, token.special, token.lstrip, token.rstrip)
            for token_id, token in self._library.get_added_tokens_decoder().items()
        }
        try:
            self._added |= _configured_tokens(config)
            self.named_tokens = _named_tokens(json_resource(checkpoint, "special_tokens_map.json"))
            self.named_tokens |= _named_tokens(config)
            if pattern := config.get("pretokenize_regex"):
                self._library.pre_tokenizer = _splitter(pattern)
        except Exception as error:  # the library raises plain Exception for a bad pattern
            raise damaged(checkpoint, "tokenizer_config.json", f"{type(error).__name__}: {error}") from None

        self.added_ids = frozenset(self._added)
        self.size: int = max(self._library.get_vocab_size(with_added_tokens=False), max(self._added, default=0) + 1)
        self.controls = {token_id: token for token_id, token in self._added.items() if token.is_control}
        self.control_ids = {token.text: token_id for token_id, token in self.controls.items()}
        self.byte_level = "ByteLevel" in str(self._library.decoder)

        self._openers = {text[0] for text in self.control_ids}
        longest_first = sorted(self.control_ids, key=len, reverse=True)
        self._control_pattern = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        self._aliases, self._true_ids = self._hide_controls()
        self._splits_words = self._knows_word_starts()

    def quote(self, text: str) -> str:
        """Marks text so that `encode_prompt` finds no control token that starts inside it."""
        require_unicode(text)
        for opener in self._openers:
            text = text.replace(opener, opener + QUOTE)
        return text

    def encode(self, text: str) -> list[int]:
        """Encodes plain text. Whatever it spells, the result holds no control token."""
        return self._encode_all([text])[0]

    def encode_prompt(self, text: str) -> list[int]:
        """Encodes a template's output, whose unquoted control tokens count. It adds no BOS, as templates write that."""
        return self.encode_prompts([text])[0]

    def encode_prompts(self, texts: Sequence[str]) -> list[list[int]]:
        """Runs `encode_prompt` on several texts in parallel."""
        aliased = (self._control_pattern.sub(lambda match: self._aliases[match[0]], text) for text in texts)
        return self._encode_all([text.replace(QUOTE, "") for text in aliased])

    def find_cut(self, text: str, start: int, end: int) -> int | None:
        """Finds a place in start..end where a prompt's two sides, encoded apart, surely give the ids of the whole."""
        found = _WORD_START.search(text, start, end) if self._splits_words else None
        return found.end() if found else None

    def encode_raw(self, text: str) -> list[int]:
        """Encodes a prompt that its author has marked up, so every control token that it spells counts."""
        require_unicode(text)
        return self.encode_prompt(text)

    def decode(self, ids: Sequence[int]) -> str:
        """Returns every token's text, control tokens included. Bytes that are not UTF-8 become U+FFFD."""
        return b"".join(map(self.token_bytes, ids)).decode(errors="replace")

    def token_bytes(self, token_id: int) -> bytes:
        """Returns a token's bytes, which may be part of a character. They are empty for an id that no token has."""
        if token_id in self._added:
            return self._added[token_id].text.encode()
        piece = self._library.id_to_token(token_id) if 0 <= token_id < self.size else None
        if piece is None or token_id in self._true_ids:
            return b""
        if self.byte_level:
            return b"".join(_BYTE_OF.get(character) or character.encode() for character in piece)
        if byte := _BYTE_TOKEN.fullmatch(piece):
            return bytes.fromhex(byte[1])
        return piece.replace("\u2581", " ").encode()

    def _encode_all(self, texts: list[str]) -> list[list[int]]:
        for text in texts:
            require_unicode(text)
        # Unlike `encode`, the batch call releases the GIL, which the engine's thread needs every round.
        encodings = self._library.encode_batch_fast(texts, add_special_tokens=False)
        return [[self._true_ids.get(token_id, token_id) for token_id in each.ids] for each in encodings]

    def _knows_word_starts(self) -> bool:
        """Whether no token, and no step of the normalizer, can reach across a _WORD_START."""
        normalizer, splitter = _as_json(self._library.normalizer), _as_json(self._library.pre_tokenizer)
        if any(token.lstrip or token.rstrip or re.search(r"\s", token.text) for token in self._added.values()):
            return False
        match splitter.get("pretokenizers"):
            case [
                {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False},
                {"type": "ByteLevel", "add_prefix_space": False, "use_regex": False},
            ]:
                return pattern in _WORD_PATTERNS and normalizer.get("type") in (None, "NFC")
        return False

    def _hide_controls(self) -> tuple[dict[str, str], dict[int, int]]:
        """Makes the library read control tokens as text, and know each by an alias that no user can guess.

        A prompt is then encoded in one call, so spaces around control tokens are treated as the model expects.
        Returns each control token's alias, and the true id for each id that the library assigned to an alias.
        """
        known = [token.content for token in self._library.get_added_tokens_decoder().values()]
        self._library.add_special_tokens([text for text in known if text in self.control_ids])
        self._library.encode_special_tokens = True
        secret = secrets.token_hex(16)
        spellings = {
            token_id: f"\ue000{secret}{token_id}\ue000" if token.is_control else token.text
            for token_id, token in self._added.items()
            if token.is_control or token.text not in known
        }
        self._library.add_tokens(
            [
                tokenizers.AddedToken(
                    spelling, lstrip=self._added[token_id].lstrip, rstrip=self._added[token_id].rstrip, normalized=False
                )
                for token_id, spelling in spellings.items()
            ]
        )
        return (
            {text: spellings[token_id] for text, token_id in self.control_ids.items()},
            {self._library.token_to_id(spelling): token_id for token_id, spelling in spellings.items()},
        )


def _load(checkpoint: Checkpoint) -> Any:
    text = text_resource(checkpoint, "tokenizer.json")
    if text is None:
        raise CheckpointError(
            f"{checkpoint.location} has no tokenizer.json, so it cannot read text; use a model that has one"
        )
    try:
        library = tokenizers.Tokenizer.from_str(text)
    except Exception as error:  # the library raises plain Exception
        raise damaged(checkpoint, "tokenizer.json", error) from None
    library.no_truncation()
    library.no_padding()
    return library


def _as_json(step: Any) -> dict[str, Any]:
    """Returns a normalizer or a pre-tokenizer as tokenizer.json has it."""
    return json.loads(step.__getstate__()) if step else {}


def _configured_tokens(config: Mapping[str, Any]) -> dict[int, AddedToken]:
    """Qwen3.6 lists its last added tokens only here."""
    return {
        int(token_id): AddedToken(token["content"], *(bool(token.get(key)) for key in ("special", "lstrip", "rstrip")))
        for token_id, token in (config.get("added_tokens_decoder") or {}).items()
        if len(token["content"])
    }


def _named_tokens(config: Mapping[str, Any]) -> dict[str, str]:
    named = {name: config[name] for name in _NAMED_TOKENS if config.get(name)}
    return {name: token if isinstance(token, str) else token["content"] for name, token in named.items()}


def _splitter(pattern: str) -> Any:
    """Re-saving through transformers swaps Qwen's pattern in tokenizer.json for one that splits combining marks."""
    return pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(tokenizers.Regex(pattern), behavior="isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )


def require_unicode(text: str) -> None:
    try:
        if not text.isascii():
            text.encode()
    except UnicodeEncodeError as error:
        surrogate = f"U+{ord(text[error.start]):04X}"
        raise PromptError(
            f"the prompt is not valid Unicode (it holds the lone surrogate {surrogate}); send it as UTF-8"
        ) from None


def _byte_alphabet() -> dict[str, bytes]:
    """Byte-level vocabularies write a visible Latin-1 byte as itself, and the others in order from U+0100."""
    visible = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = [byte for byte in range(256) if byte not in visible]
    return {chr(byte): bytes([byte]) for byte in visible} | {
        chr(0x100 + index): bytes([byte]) for index, byte in enumerate(others)
    }


_BYTE_OF = _byte_alphabet()
