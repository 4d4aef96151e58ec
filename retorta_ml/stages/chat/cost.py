"""What it takes to load a model for a chat, as far as its config tells. Nothing here imports torch."""

import dataclasses

from launcher.api import RequestError, format_bytes
from retorta_ml.memory.shapes import shape_of
from retorta_ml.models.locate import ModelFiles

_RUNTIME_BYTES = 2**29  # Python with torch, or CUDA's context; and one conversation's activations
_LARGE_BYTES = 2**30
_BYTES_A_SECOND_A_CORE = 5e9  # each token reads all the weights once
_QUANTIZED_BYTES = {"8bit": 1.0, "4bit": 0.57}


@dataclasses.dataclass(frozen=True)
class Cost:
    name: str
    download_bytes: int
    parameters: int
    """0 if the model's files do not tell."""
    quantizable: int
    quantize: str

    def weight_bytes(self, value_bytes: int) -> int:
        saved = self.quantizable * (value_bytes - _QUANTIZED_BYTES.get(self.quantize, value_bytes))
        return int(self.parameters * value_bytes - saved)

    def memory_bytes(self, value_bytes: int) -> int:
        return self.weight_bytes(value_bytes) + _RUNTIME_BYTES

    def is_large(self, value_bytes: int) -> bool:
        return not self.parameters or max(self.download_bytes, self.weight_bytes(value_bytes)) > _LARGE_BYTES

    def check_fit(self, value_bytes: int, free_bytes: int, place: str) -> None:
        if self.parameters and (needed := self.memory_bytes(value_bytes)) > free_bytes:
            quantized = dataclasses.replace(self, quantize="4bit").memory_bytes(value_bytes)
            fix = "add job.quantize=4bit, or " if quantized <= free_bytes else ""
            raise RequestError(
                f"{self.name} needs about {format_bytes(needed)}, and {place} has {format_bytes(free_bytes)} free: "
                f"{fix}take a larger node, as with `{self.srun(value_bytes)}`."
            )

    def describe(self, value_bytes: int, cpus: int) -> str:
        parts = [f"a download of {format_bytes(self.download_bytes)}"] if self.download_bytes else []
        if not self.parameters:
            return ", ".join([*parts, f"{cpus} core(s), and memory that its config does not tell"])
        speed = cpus * _BYTES_A_SECOND_A_CORE / self.weight_bytes(value_bytes)
        parts += [f"about {format_bytes(self.memory_bytes(value_bytes))} of memory and {cpus} core(s)"]
        return f"{', '.join(parts)}, for an estimated {float(f'{speed:.1g}'):g} token(s) a second"

    def srun(self, value_bytes: int) -> str:
        return f"srun --pty --gres=gpu:1 --mem={self.memory_bytes(value_bytes) * 5 // 2**32 + 4}G bash"


def estimate_cost(files: ModelFiles, quantize: str) -> Cost:
    whole, shape = files.base or files, shape_of(files, None)
    download = sum(each.bytes_to_download() for each in {files, whole})
    parameters, quantizable = (shape.parameters, shape.quantizable_parameters) if shape else (0, 0)
    if files.is_quantized:
        stored = files.config["quantization_config"]
        quantize = "4bit" if stored.get("load_in_4bit") or stored.get("bits") == 4 else "8bit"
    elif not (shape and shape.is_known):  # it may have more weights than its config shows, such as experts
        on_disk = (sum(path.stat().st_size for path in whole.folder.glob(kind)) for kind in ("*.safetensors", "*.bin"))
        is_half = "16" in str(files.config.get("dtype") or files.config.get("torch_dtype"))
        parameters = max(parameters, (download + max(on_disk)) // (2 if is_half else 4))
    return Cost(files.name, download, parameters, quantizable, quantize)
