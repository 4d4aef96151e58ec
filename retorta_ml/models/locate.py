"""Finding a model's files, in a folder or on the hub, without torch. A cached model needs no network."""

import dataclasses
import functools
import hashlib
import importlib.util
import json
import os
import re
import warnings
from pathlib import Path
from typing import Any

from launcher.api import MissingInput, RequestError, detect_encoding, file_digest
from retorta_ml.data.digests import sampled_digest
from retorta_ml.data.examples import Family, LabelKind

_CONTENT_SUFFIXES = (".json", ".safetensors", ".bin", ".model", ".spm", ".jinja", ".py")
_VOCABULARY = re.compile(r"(vocab|merges)\.txt|.*\.(tiktoken|codes)")
_BASE_FILE = re.compile(r"config\.json|.*model.*\.(safetensors|bin)")
BASE_RECORD = "adapter_base.json"
_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.spm", "*.codes", "*.jinja", "*.py", "*.tiktoken"]
_WEIGHTS = ("*model*.safetensors", "pytorch_model*.bin")
SENTENCEPIECE_FILES = ("tokenizer.model", "spiece.model", "spm.model", "sentencepiece.bpe.model", "sentencepiece.model")
TOKENIZER_FILES = ("tokenizer.json", "vocab.json", "vocab.txt", *SENTENCEPIECE_FILES)
_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin", "adapter_model.safetensors")


@dataclasses.dataclass(frozen=True)
class ModelFiles:
    name: str
    folder: Path
    revision: str | None
    """The hub's commit; None for a folder."""
    base: "ModelFiles | None" = None
    """What a LoRA result was trained on."""
    template_file: Path | None = dataclasses.field(default=None, kw_only=True)
    """It replaces the model's own chat template."""
    languages: dict[str, str] = dataclasses.field(default_factory=dict, kw_only=True, hash=False)
    """The tokenizer's `src_lang` and `tgt_lang`, where they replace its own."""

    @functools.cached_property
    def config(self) -> dict[str, Any]:
        return self.base.config if self.base else _read_json(self.folder / "config.json")

    @property
    def text_config(self) -> dict[str, Any]:
        """Of a model that also sees or hears, that of its text side."""
        return self.config | (self.config.get("text_config") or {})

    @property
    def pin(self) -> str:
        """Changes whenever the model does. A folder's is of its content when it was first asked for."""
        return f"{self.name}@{self.revision}" if self.revision else _folder_pin(self._digests)

    @property
    def weights_pin(self) -> str:
        """Of what an adapter rests on, which its tokenizer and its chat template are not."""
        if self.revision:
            return self.pin
        return _folder_pin({name: digest for name, digest in self._digests.items() if _BASE_FILE.fullmatch(name)})

    def former_pin(self) -> str:
        """As the first release made it, of samples."""
        paths = (path for path in sorted(self.folder.iterdir()) if path.suffix in _CONTENT_SUFFIXES and path.is_file())
        return _folder_pin({path.name: sampled_digest(path, blocks=256, block_size=4096) for path in paths})

    def has_pin(self, pin: str) -> bool:
        return pin == self.pin or (not self.revision and pin == self.former_pin())

    @functools.cached_property
    def _digests(self) -> dict[str, bytes]:
        paths = (path for path in sorted(self.folder.iterdir()) if path.is_file())
        return {p.name: file_digest(p) for p in paths if p.suffix in _CONTENT_SUFFIXES or _VOCABULARY.fullmatch(p.name)}

    @property
    def is_quantized(self) -> bool:
        return "quantization_config" in self.config

    @property
    def family(self) -> Family:
        if self.config.get("is_encoder_decoder"):
            return "seq2seq"
        generative = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")
        architectures = self.config.get("architectures") or ["ForCausalLM"]
        return "causal" if architectures[0].endswith(generative) else "classifier"

    @property
    def labels(self) -> list[str] | None:
        """The classes of a trained classifier, in the order of its outputs."""
        if not any(name.endswith("SequenceClassification") for name in self.config.get("architectures") or []):
            return None
        names = self.config.get("id2label") or {"0": "LABEL_0", "1": "LABEL_1"}
        return [str(names[str(index)]) for index in range(len(names))]

    @property
    def label_kind(self) -> LabelKind:
        if self.config.get("problem_type") == "multi_label_classification":
            return "classes"
        return "score" if len(self.labels or ()) == 1 else "class"

    @property
    def max_positions(self) -> int | None:
        if self.config.get("relative_attention_num_buckets"):
            return None
        positions = self.text_config.get("max_position_embeddings") or self.config.get("n_positions")
        return positions and positions - 2 * ("roberta" in self.config.get("model_type", ""))

    @property
    def layers(self) -> int | None:
        keys = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "encoder_layers")
        return next(filter(None, map(self.text_config.get, keys)), None)

    @property
    def overflows_fp16(self) -> bool:
        return "t5" in self.config.get("model_type", "")

    @property
    def needs_own_code(self) -> bool:
        """Many models still ship code for an architecture that transformers has since taken in."""
        if "auto_map" not in self.config:
            return False
        spec = importlib.util.find_spec("transformers")  # found, not imported
        models = Path(spec.origin).parent / "models" if spec and spec.origin else None
        return not (models and (models / self.config.get("model_type", "?").replace("-", "_")).is_dir())

    @property
    def chat_template(self) -> str | dict[str, str] | None:
        file = self.template_file or find_template(self.tokenizer_folder)
        return read_template(file) if file else None

    @property
    def has_chat_template(self) -> bool:
        return bool(self.chat_template)

    @property
    def tokenizer_config(self) -> dict[str, Any]:
        file = self.tokenizer_folder / "tokenizer_config.json"
        return _read_json(file) if file.is_file() else {}

    @property
    def tokenizer_folder(self) -> Path:
        return self.base.tokenizer_folder if self.base and not _has_tokenizer(self.folder) else self.folder

    @property
    def tokenizer_packages(self) -> list[str]:
        """What transformers needs in order to read a tokenizer that comes only in SentencePiece's format."""
        folder = self.tokenizer_folder
        is_only_pieces = not (folder / "tokenizer.json").is_file() and any(
            (folder / name).is_file() for name in (*SENTENCEPIECE_FILES, "source.spm")
        )
        return ["sentencepiece", "protobuf"] * is_only_pieces

    def bytes_to_download(self) -> int:
        """Of the weights. 0 if they are here, or if the hub does not answer."""
        if not self.revision or _has_weights(self.folder):
            return 0
        from retorta_ml.hub import downloads  # with the hub's client, which is slow to import

        sizes = (downloads.bytes_to_download(self.name, "model", self.revision, [kind], "*/*") for kind in _WEIGHTS)
        return next(filter(None, sizes), 0)

    def load_tokenizer(self, *, trust_remote_code: bool) -> Any:
        """Some, such as Marian's and M2M100's, are written in Python and have no `backend_tokenizer`."""
        from transformers import AutoTokenizer  # seconds to import

        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Recommended: pip install sacremoses")  # which Marian's never calls
            options = {"trust_remote_code": trust_remote_code, **self.languages}
            tokenizer = AutoTokenizer.from_pretrained(self.tokenizer_folder, **options)
        if self.template_file or not tokenizer.chat_template:  # a vision model may keep it with its processor
            tokenizer.chat_template = self.chat_template
        return tokenizer


def _folder_pin(digests: dict[str, bytes]) -> str:
    content = b"".join(os.fsencode(name) + digest for name, digest in digests.items())
    return f"folder {hashlib.sha256(content).hexdigest()[:16]}"


def _check_base(adapter: Path, base: ModelFiles, key: str) -> None:
    """On other weights of the same shape an adapter loads without complaint, and gives nonsense."""
    if base.revision:
        return
    if (adapter / BASE_RECORD).is_file():
        is_same = _read_json(adapter / BASE_RECORD).get("weights") == base.weights_pin
    else:  # the first release pinned the base only in the run
        pins = [file.read_text(encoding="utf-8").strip('"\n') for file in adapter.parent.glob("state/decision-*.json")]
        pins = [pin for pin in pins if pin.startswith("folder ")]
        is_same = not pins or any(map(base.has_pin, pins))
    if not is_same:
        raise RequestError(
            f"{key}={adapter} is an adapter, and its base {base.folder} has changed since it was trained: "
            "put the old model back there, or train the adapter again."
        )


def find_template(folder: Path) -> Path | None:
    files = (folder / name for name in ("chat_template.jinja", "tokenizer_config.json", "chat_template.json"))
    return next((file for file in files if file.is_file() and read_template(file)), None)


def read_template(file: Path) -> str | dict[str, str] | None:
    """A file of JSON may have several, by name."""
    if file.suffix != ".json":
        return file.read_text(encoding=detect_encoding(file.read_bytes())).removeprefix("\ufeff")
    found = _read_json(file).get("chat_template")
    return {each["name"]: each["template"] for each in found} if isinstance(found, list) else found


def locate_template(name: str) -> Path:
    """The file with the template that `data.chat_template` names."""
    key, path = "data.chat_template", Path(name)
    if not path.is_absolute() and (path.suffix in (".jinja", ".j2", ".json", ".txt") or "/" not in name):
        raise MissingInput(f"{key}={name} does not exist: name a file, a model's folder, or a model as OWNER/NAME.")
    file = (
        path if path.is_file() else find_template(path if path.is_dir() else locate(name, key, download=False).folder)
    )
    if not file or "messages" not in str(read_template(file)):
        raise RequestError(f"{key}={name} has no chat template: name an instruct model, or a file of Jinja.")
    return file


def locate(name: str, key: str, *, download: bool = True, pin: str | None = None) -> ModelFiles:
    """`name` is an absolute folder, `owner/model` or `owner/model@revision`. Only `download` gets weights."""
    if Path(name).is_absolute():
        folder, revision = Path(name), None
        if not folder.is_dir():
            raise MissingInput(f"{key}={name} is not a folder: check the path.")
        if (folder / "run.json").is_file():
            raise RequestError(f"{key}={name} is a run, not a model: add /model to the path.")
    else:
        name, _, wanted = (pin or name).partition("@")
        folder = _cached(name, wanted or None) or _download(name, wanted or None, key, weights=download)
        revision = folder.name
    base = None
    adapter_file = folder / "adapter_config.json"
    if adapter_file.is_file() and (folder / "config.json").is_file():
        base = ModelFiles(name, folder, revision)
    elif adapter_file.is_file():
        adapter = _read_json(adapter_file)
        at = f"@{adapter['revision']}" if adapter.get("revision") else ""
        base = locate(adapter["base_model_name_or_path"] + at, f"{key}'s base", download=download)
        _check_base(folder, base, key)
    elif not (folder / "config.json").is_file():
        raise RequestError(f"{key}={name} has no config.json: name a model in Hugging Face's format.")
    files = ModelFiles(name, folder, revision, base)
    if not _has_tokenizer(files.tokenizer_folder):
        raise RequestError(f"{key}={name} has no tokenizer: save one there with save_pretrained.")
    if (download or not revision) and not _has_weights(folder):
        raise RequestError(f"{key}={name} lacks some of its weights: save or download it again.")
    return files


def _cached(name: str, revision: str | None) -> Path | None:
    """By the cache's documented layout: the library's own lookup takes a fifth of a submission to import."""
    from huggingface_hub.constants import HF_HUB_CACHE

    repository = Path(HF_HUB_CACHE, "models--" + name.replace("/", "--"))
    reference = repository / "refs" / (revision or "main")
    folder = repository / "snapshots" / (reference.read_text().strip() if reference.is_file() else revision or "main")
    is_adapter = (folder / "adapter_config.json").is_file()  # which may use its base's tokenizer
    is_described = is_adapter or ((folder / "config.json").is_file() and _has_tokenizer(folder))
    return folder if is_described and _has_weights(folder) else None


def _download(name: str, revision: str | None, key: str, *, weights: bool) -> Path:
    from retorta_ml.hub import downloads  # with the hub's client, which is slow to import

    def fetch(patterns: list[str], revision: str | None) -> Path:
        return downloads.download(name, "model", revision, patterns, f"{key}={name}", ignore="*/*")

    with downloads.explained(name, "model", revision, f"{key}={name}"):
        folder = fetch(_SMALL_FILES, revision)
        for pattern in _WEIGHTS if weights else ():
            if not _has_weights(folder):
                fetch([pattern], folder.name)
        return folder


def _has_weights(folder: Path) -> bool:
    for name in _WEIGHT_FILES:
        index = folder / f"{name}.index.json"
        shards = set(_read_json(index)["weight_map"].values()) if index.is_file() else {name}
        if all((folder / shard).is_file() for shard in shards):
            return True
    return False


def _has_tokenizer(folder: Path) -> bool:
    config = folder / "config.json"
    is_marian = config.is_file() and _read_json(config).get("model_type") == "marian"
    if is_marian and not (folder / "tokenizer.json").is_file():
        return all((folder / name).is_file() for name in ("vocab.json", "source.spm", "target.spm"))
    if any((folder / name).is_file() for name in TOKENIZER_FILES):
        return True
    settings = folder / "tokenizer_config.json"  # bytes need no vocabulary
    return settings.is_file() and _read_json(settings).get("tokenizer_class") == "ByT5Tokenizer"


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_text(encoding="utf-8")))
    except (ValueError, TypeError) as error:
        raise RequestError(f"{path} is damaged ({error}): save or download the model again.") from None
