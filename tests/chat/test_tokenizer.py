import json

import tokenizers
from support.chat import MemoryCheckpoint, byte_checkpoint, folder_checkpoint, real_tokenizer_json, scripted_stream

from ninfer.chat.input_processor import InputProcessor
from ninfer.chat.tokenizer import Tokenizer
from ninfer_llama.template import LlamaTemplate


def test_every_character_survives_a_round_trip():
    tokenizer = Tokenizer(byte_checkpoint())
    text = "".join(map(chr, range(0x900))) + "😊<|im_end|><think>"
    ids = tokenizer.encode(text)
    assert tokenizer.decode(ids) == text
    assert not tokenizer.added_ids.intersection(ids)


def test_tokens_listed_only_in_the_config_keep_their_ids():
    added = {"270": {"content": "<|audio|>", "special": True}, "272": {"content": "word"}}
    tokenizer = Tokenizer(byte_checkpoint({"tokenizer_config.json": {"added_tokens_decoder": added}}))
    assert tokenizer.size == 273
    assert tokenizer.encode_prompt("<|audio|>word") == [270, 272]
    assert tokenizer.decode([270, 272]) == "<|audio|>word"
    assert tokenizer.decode([*range(264, 270), 271, 999]) == ""


def sentencepiece_tokenizer():
    pieces = ["<unk>", "<s>", "</s>", "▁", "a", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    library = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [("▁", "a")], byte_fallback=True))
    library.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first")
    library.decoder = tokenizers.decoders.Metaspace()
    library.add_special_tokens(["<s>", tokenizers.AddedToken("</s>", rstrip=True)])
    library.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return library


def test_sentencepiece_spaces_and_bytes_match_the_library():
    library = sentencepiece_tokenizer()
    tokenizer = Tokenizer(MemoryCheckpoint({"tokenizer.json": library.to_str()}))
    for text in ("a a", "<s>a</s>  a é", "a<s> a"):
        assert tokenizer.encode_prompt(text) == library.encode(text, add_special_tokens=False).ids


def test_a_templates_bos_is_not_doubled_and_a_reply_starts_without_a_space():
    files = {
        "tokenizer.json": sentencepiece_tokenizer().to_str(),
        "tokenizer_config.json": {"bos_token": {"content": "<s>"}, "add_bos_token": True},
        "chat_template.jinja": "{{ bos_token }}a{% if messages %}{% endif %}",
    }
    input_processor = InputProcessor(MemoryCheckpoint(files), LlamaTemplate(), 99)
    reply = scripted_stream(input_processor, [input_processor.tokenizer.encode("a aé")]).reply()
    assert (reply.prompt_tokens, reply.text) == (2, "a aé")


def test_the_real_tokenizer_gives_the_published_ids_even_when_resaved(test_data):
    folder = test_data / "data/checkpoints"
    original = real_tokenizer_json(test_data)
    resaved = original.replace(r"[\\p{L}\\p{M}]+", r"\\p{L}+").replace(r"\\p{L}\\p{M}\\p{N}", r"\\p{L}\\p{N}")
    assert resaved != original
    tokenizer = Tokenizer(folder_checkpoint(folder / "Qwen3.6-27B", {"tokenizer.json": resaved}))

    assert len(tokenizer.encode("नमस्ते दुनिया")) == 6
    assert (tokenizer.size, tokenizer.added_ids) == (248077, frozenset(range(248044, 248077)))
    library = tokenizers.Tokenizer.from_str(original)
    for case in json.loads((folder / "tokenizer/encodings.json").read_text()):
        assert tokenizer.encode_prompt(case["text"]) == case["ids"]
        assert tokenizer.decode(case["ids"]) == library.decode(case["ids"], skip_special_tokens=False)
