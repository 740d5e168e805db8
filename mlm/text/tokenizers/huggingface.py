"""The conventions of Hugging Face model directories. No other tokenizer module knows a family by name.

Transformers takes only the vocabulary from a family's files and builds the other stages from
`tokenizer_config.json`, even where `tokenizer.json` describes them otherwise. Equal ids need the same here.
"""

import base64
import dataclasses
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from tokenizers import Regex, decoders, normalizers, pre_tokenizers

from mlm import files
from mlm.text.tokenizers.export import ROLE_KEYS
from mlm.text.tokenizers.pipeline import Tokenizer
from mlm.text.tokenizers.sentence_piece import ModelProto, SentencePieceTokenizer, convert_model
from mlm.text.tokenizers.spec import (
    CONTROL_TOKENS,
    Spec,
    added_token,
    assemble,
    has_step,
    list_pieces,
    steps,
    with_controls,
    wordpiece_model,
)

SETTINGS_FILES = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "config.json")

Settings = Mapping[str, Any]

_ANGLED = {"pad": "<pad>", "unknown": "<unk>", "start": "<s>", "end": "</s>", "mask": "<mask>"}
# `tokenizers` may misread the last bit of a fraction in JSON, which breaks ties (as in "0000000") another
# way than transformers does. Scaled to whole numbers the scores are read exactly, and rank paths as before.
_SCORE_SCALE = 2**24


def _wordpiece(spec: Spec, settings: Settings) -> Spec:
    vocabulary, unknown = spec["model"]["vocab"], _spelling(settings.get("unk_token")) or "[UNK]"
    if unknown not in vocabulary:
        raise ValueError(f"a WordPiece vocabulary has one piece a line, and {unknown} among them")
    # Transformers lower-cases when nothing is set, which would leave half of a cased vocabulary unused.
    cased = any(piece.isalpha() and piece.isascii() and not piece.islower() for piece in vocabulary)
    normalizer = normalizers.BertNormalizer(
        handle_chinese_chars=settings.get("tokenize_chinese_chars", True),
        strip_accents=settings.get("strip_accents"),
        lowercase=settings.get("do_lower_case", not cased),
    )
    return assemble(
        wordpiece_model(vocabulary, unknown),
        normalizer=normalizer,
        pre_tokenizer=pre_tokenizers.BertPreTokenizer(),
        decoder=decoders.WordPiece(),
    )


def _byte_level(spec: Spec, settings: Settings) -> Spec:
    return assemble(
        {key: spec["model"][key] for key in ("type", "vocab", "merges")},
        normalizer=None,
        pre_tokenizer=pre_tokenizers.ByteLevel(add_prefix_space=bool(settings.get("add_prefix_space"))),
        decoder=decoders.ByteLevel(),
    )


def _unigram(spec: Spec, rules: list[Any], cuts: list[Any], scheme: str) -> Spec:
    scored = [(piece, score * _SCORE_SCALE) for piece, score in spec["model"]["vocab"]]
    return assemble(
        spec["model"] | {"vocab": scored, "byte_fallback": False},
        normalizer=normalizers.Sequence(rules),
        pre_tokenizer=pre_tokenizers.Sequence([*cuts, pre_tokenizers.Metaspace(prepend_scheme=scheme)]),
        decoder=decoders.Metaspace(prepend_scheme=scheme),
    )


def _table(spec: Spec) -> list[normalizers.Normalizer]:
    tables = [step.get("precompiled_charsmap") for step in steps(spec.get("normalizer"))]
    return [normalizers.Precompiled(base64.b64decode(table)) for table in tables if table]


def _t5(spec: Spec, _: Settings) -> Spec:
    return _unigram(spec, _table(spec), [pre_tokenizers.WhitespaceSplit()], "always")


def _xlm_roberta(spec: Spec, settings: Settings) -> Spec:
    scheme = "always" if settings.get("add_prefix_space", True) else "never"
    return _unigram(spec, _table(spec), [pre_tokenizers.WhitespaceSplit()], scheme)


def _albert(spec: Spec, settings: Settings) -> Spec:
    rules: list[Any] = [normalizers.Replace(quotes, '"') for quotes in ("``", "''")]
    rules += [] if settings.get("keep_accents") else [normalizers.NFKD(), normalizers.StripAccents()]
    rules += [normalizers.Lowercase()] if settings.get("do_lower_case", True) else []
    scheme = "always" if settings.get("add_prefix_space", True) else "never"
    return _unigram(spec, rules + _table(spec), [pre_tokenizers.WhitespaceSplit()], scheme)


def _deberta_v2(spec: Spec, settings: Settings) -> Spec:
    rules: list[Any] = [normalizers.Lowercase()] if settings.get("do_lower_case") else []
    strip = normalizers.Strip(left=False)
    if table := _table(spec):
        rules += [*table, strip, normalizers.Replace(Regex(" {2,}"), " ")]
    else:
        rules += [normalizers.Replace(Regex(r"\s{2,}|[\n\r\t]"), " "), normalizers.NFC(), strip]
    cuts = [pre_tokenizers.Punctuation()] if settings.get("split_by_punct") else []
    return _unigram(spec, rules, cuts, "always" if settings.get("add_prefix_space", True) else "first")


def _fairseq_order(model: Spec, _: Settings) -> Spec:
    """Fairseq's four control tokens take the place of SentencePiece's three, and the mask comes last."""
    controls = [[_ANGLED[role], 0.0] for role in ("start", "pad", "end", "unknown")]
    return model | {"unk_id": 3, "vocab": [*controls, *model["vocab"][3:], [_ANGLED["mask"], 0.0]]}


def _with_sentinels(model: Spec, settings: Settings) -> Spec:
    sentinels = [[f"<extra_id_{number}>", 0.0] for number in range(settings.get("extra_ids", 100))]
    return model | {"vocab": model["vocab"] + sentinels[::-1]}


@dataclasses.dataclass(frozen=True)
class _Family:
    names: tuple[str, ...]
    """Its values of `model_type`; without hyphens they also name its tokenizer classes."""
    file: str
    """The vocabulary file by which it is known when no settings name a family."""
    model: str
    build: Callable[[Spec, Settings], Spec]
    roles: Mapping[str, str]
    separators: int = 1
    renumber: Callable[[Spec, Settings], Spec] = lambda model, _: model
    """Turns the ids of a SentencePiece file into the model's."""


_T5_ROLES = {role: _ANGLED[role] for role in ("pad", "unknown", "end")}
_ALBERT_ROLES = CONTROL_TOKENS | {role: _ANGLED[role] for role in ("pad", "unknown")}
_FAMILIES = (
    _Family(("bert", "distilbert", "electra"), "vocab.txt", "WordPiece", _wordpiece, CONTROL_TOKENS),
    _Family(("roberta",), "vocab.json", "BPE", _byte_level, _ANGLED, 2),
    _Family(("deberta",), "vocab.json", "BPE", _byte_level, CONTROL_TOKENS, 2),
    _Family(("deberta-v2",), "spm.model", "Unigram", _deberta_v2, CONTROL_TOKENS),
    _Family(("xlm-roberta",), "sentencepiece.bpe.model", "Unigram", _xlm_roberta, _ANGLED, 2, _fairseq_order),
    _Family(("t5",), "spiece.model", "Unigram", _t5, _T5_ROLES, 1, _with_sentinels),
    _Family(("mpnet",), "vocab.txt", "WordPiece", _wordpiece, _ANGLED | {"unknown": "[UNK]"}, 2),
    _Family(("albert",), "spiece.model", "Unigram", _albert, _ALBERT_ROLES),
)
VOCABULARY_FILES = tuple(dict.fromkeys(family.file for family in _FAMILIES))


def from_spec(spec: Spec, path: Path) -> Tokenizer:
    """The tokenizer that transformers makes of the `spec` read from `path` and the settings beside it."""
    settings = _read_settings(path.parent)
    family = _named_family(spec, settings)
    if family is None and "pre_tokenizer" not in spec:
        fitting = [family for family in _FAMILIES if family.model == spec["model"]["type"]]
        family = next((each for each in fitting if each.roles["end"] in spec["model"]["vocab"]), fitting[0])
    if family:
        return _build(family, spec, settings)
    spec = _with_added_tokens(spec, settings)
    roles = _roles(settings, _usual_roles(spec))
    return Tokenizer(_with_controls(spec, roles, settings), roles, _separators(spec))


def from_sentencepiece(model: ModelProto, path: Path) -> Tokenizer:
    """A family's file is run as transformers runs it; any other by `sentencepiece` itself."""
    spec, settings = convert_model(model), _read_settings(path.parent)
    family = _named_family(spec, settings)
    if family is None and not (settings.get("tokenizer_class") or settings.get("model_type")):
        fitting = (
            each for each in _FAMILIES if (each.file, each.model) == (path.name, spec["model"]["type"])
        )
        family = next((each for each in fitting if each.roles["end"] in list_pieces(spec)), None)
    own = [piece.piece for piece in model.pieces if piece.type in (piece.CONTROL, piece.UNKNOWN)]
    if family:
        spec["model"] = family.renumber(spec["model"], settings)
        sentinels = [piece for piece, _ in spec["model"]["vocab"][len(model.pieces) :] if "extra_id" in piece]
        return _build(family, with_controls(spec, own + sentinels, mask=None), settings)
    unknown = {"unknown": model.pieces[model.trainer_spec.unk_id].piece}
    roles = _roles(settings, CONTROL_TOKENS | _usual_roles(spec) | unknown)
    spec = _with_controls(_with_added_tokens(with_controls(spec, own, mask=None), settings), roles, settings)
    if all(token["special"] for token in spec["added_tokens"]):
        return SentencePieceTokenizer(spec, roles, model.SerializeToString())
    return Tokenizer(spec, roles)


def _build(family: _Family, spec: Spec, settings: Settings) -> Tokenizer:
    spec = _with_added_tokens(family.build(spec, settings) | {"added_tokens": spec["added_tokens"]}, settings)
    roles = _roles(settings, family.roles)
    return Tokenizer(_with_controls(spec, roles, settings), roles, family.separators)


def _read_settings(directory: Path) -> Settings:
    found = {
        name: files.read_json(directory / name) for name in SETTINGS_FILES if (directory / name).is_file()
    }
    for name, value in found.items():
        if not isinstance(value, dict):
            raise ValueError(f"the {name} beside it does not hold settings")
    settings = {key: found.get("config.json", {}).get(key) for key in ("model_type", "tokenizer_class")}
    settings |= found.get("tokenizer_config.json", {})
    if "added_tokens_decoder" not in settings:
        settings |= found.get("special_tokens_map.json", {})
        added = found.get("added_tokens.json", {})
        settings["added_tokens_decoder"] = {token_id: {"content": token} for token, token_id in added.items()}
    return settings


def _named_family(spec: Spec, settings: Settings) -> _Family | None:
    name = settings.get("tokenizer_class") or settings.get("model_type") or ""
    name = name.removesuffix("Fast").removesuffix("Tokenizer").lower().replace("-", "")
    fitting = (family for family in _FAMILIES if family.model == spec["model"]["type"])
    return next((each for each in fitting if name in (known.replace("-", "") for known in each.names)), None)


def _spelling(token: str | Mapping[str, Any] | None) -> str | None:
    return token["content"] if isinstance(token, Mapping) else token


def _usual_roles(spec: Spec) -> dict[str, str]:
    """The roles that conventional spellings give away, and the two that no model can do without."""
    pieces = set(list_pieces(spec))
    found = {
        role: token for usual in (_ANGLED, CONTROL_TOKENS) for role, token in usual.items() if token in pieces
    }
    return {role: CONTROL_TOKENS[role] for role in ("pad", "end")} | found


def _roles(settings: Settings, defaults: Mapping[str, str]) -> dict[str, str]:
    roles = {}
    for role, keys in ROLE_KEYS.items():
        spellings = [*(_spelling(settings.get(key)) for key in keys), defaults.get(role)]
        if spelling := next(filter(None, spellings), None):
            roles[role] = spelling
    if all(settings.get(key, "") is None for key in ROLE_KEYS["start"]):  # Said to have none, as for T5.
        roles.pop("start", None)
    return roles


def _with_added_tokens(spec: Spec, settings: Settings) -> Spec:
    tokens = {token["id"]: token for token in spec["added_tokens"]}
    for key, token in settings["added_tokens_decoder"].items():
        options = {
            name: token[name] for name in ("single_word", "lstrip", "rstrip", "normalized") if name in token
        }
        plain = added_token(int(key), token["content"], special=token.get("special", False))
        tokens[int(key)] = tokens.get(int(key), plain) | options
    return spec | {"added_tokens": [tokens[token_id] for token_id in sorted(tokens)]}


def _with_controls(spec: Spec, roles: Mapping[str, str], settings: Settings) -> Spec:
    further = settings.get("extra_special_tokens") or settings.get("additional_special_tokens") or []
    further = further.values() if isinstance(further, Mapping) else further
    controls = [*roles.values(), *filter(None, map(_spelling, further))]
    return with_controls(spec, controls, mask=roles.get("mask"))


def _separators(spec: Spec) -> int:
    framing = spec.get("post_processor")
    for step in steps(framing):
        if step["type"] == "TemplateProcessing":
            parts = [part.get("SpecialToken", {}).get("id") for part in step["pair"]]
            texts = [place for place, token in enumerate(parts) if token is None]
            between = parts[texts[0] + 1 : texts[-1]] if texts else []
            return between.count(between[0]) if between else 1
    return 2 if has_step(framing, "RobertaProcessing") else 1
