"""Checkpoints in the form of OPUS-MT's: real SentencePiece models, seeded weights."""

import functools
import io
import json
import random

import sentencepiece
import torch
from transformers import MarianConfig, MarianMTModel

WORDS = {
    "source": "the a dog cat child sees follows likes red small old house garden today and not",
    "target": "der die ein Hund Katze Kind sieht folgt mag rote kleine Häuser Garten heute größer",
}
SOURCES = [
    ">>deu<< the dog sees a cat",
    ">>nld<< a small child likes the old garden today",
    ">>deu<< not red ☃",
]
TARGETS = ["der Hund sieht die Katze", "ein Kind mag heute kleine Häuser", "größer"]


@functools.cache
def _sentencepiece(side):
    rng = random.Random(0)
    lines = [" ".join(rng.choices(WORDS[side].split(), k=6)) for _ in range(200)]
    stream = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines), model_writer=stream, vocab_size=36, minloglevel=2, num_threads=1
    )
    processor = sentencepiece.SentencePieceProcessor(model_proto=stream.getvalue())
    return stream.getvalue(), [processor.id_to_piece(i) for i in range(3, len(processor))]


def _write_json(path, value):
    path.write_text(json.dumps(value), encoding="utf-8")


def save_marian(folder, separate=False, old=False, edit=None, tags=(">>deu<<", ">>nld<<"), **settings):
    """`old` is the form of 2020: a pickle with position tables, and generation settings in config.json."""
    folder.mkdir(parents=True, exist_ok=True)
    pieces = {}
    for side in WORDS:
        proto, pieces[side] = _sentencepiece(side)
        (folder / f"{side}.spm").write_bytes(proto)
    source = ["</s>", "<unk>", *tags, *pieces["source"]]
    if separate:  # both must have the padding token at one id
        target = ["</s>", "<unk>", "<pad>", *pieces["target"]]
        source.insert(2, "<pad>")
        _write_json(folder / "target_vocab.json", {token: i for i, token in enumerate(target)})
    else:
        source = target = [*dict.fromkeys(source + pieces["target"]), "<pad>"]
    _write_json(folder / "vocab.json", {token: i for i, token in enumerate(source)})
    tokenizer_settings = {"source_lang": "en", "target_lang": "de", "separate_vocabs": separate}
    _write_json(folder / "tokenizer_config.json", tokenizer_settings)

    pad = target.index("<pad>")
    tokens = {"pad_token_id": pad, "decoder_start_token_id": pad, "eos_token_id": 0, "bos_token_id": 0}
    sizes = {"d_model": 16, "encoder_layers": 2, "decoder_layers": 1, "max_position_embeddings": 64}
    sizes |= {
        f"{stack}_{name}": size
        for stack in ("encoder", "decoder")
        for name, size in (("ffn_dim", 24), ("attention_heads", 2))
    }
    form = {"activation_function": "swish", "scale_embedding": True, "vocab_size": len(source)}
    form |= {"decoder_vocab_size": len(target), "share_encoder_decoder_embeddings": not separate}
    torch.manual_seed(0)
    model = MarianMTModel(MarianConfig(**tokens | sizes | form | settings))
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if "embed_positions" not in name:
                scale = 0.4 if "encoder_attn." in name else 0.2  # so that outputs depend on the source
                parameter += torch.randn_like(parameter) * (scale if parameter.dim() == 2 else 0.05)
        model.final_logits_bias.normal_(std=0.2)
        model.final_logits_bias[0, 1] = -5  # <unk>
        model.model.decoder.embed_tokens.weight[pad] = 0
        if edit:
            edit(model)
    model.save_pretrained(folder)

    decoding = tokens | {"num_beams": 4, "max_length": 24, "bad_words_ids": [[pad]], "forced_eos_token_id": 0}
    if old:
        for name in ("model.safetensors", "generation_config.json"):
            (folder / name).unlink()
        torch.save(model.state_dict(), folder / "pytorch_model.bin")
        unread = {"normalize_before": False, "static_position_embeddings": True, "_num_labels": 3}
        _write_json(
            folder / "config.json", json.loads((folder / "config.json").read_text()) | decoding | unread
        )
    else:
        _write_json(folder / "generation_config.json", decoding | {"renormalize_logits": True})
    return folder
