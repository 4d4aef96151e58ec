"""Telling images, sound and video, which are not read, by a column's name or its values."""

import functools
import re
from typing import Any

from retorta_ml.data.columns import fold

_NAME = re.compile(
    r"(?:decoded|input|source|question)?"
    r"(?:(?P<image>images?|imgs?|pictures?|photos?|figures?|screenshots?|imagem|imagens|fotos?|figuras?|pixelvalues)"
    r"|(?P<audio>audios?|wavs?|waveform)|(?P<video>videos?)|(?P<attachment>attachments?|inlinedata|filedata))"
    r"(?:paths?|urls?|uri|files?|filepath|filenames?|names?|bytes|data|base64|b64|\d+)?"
)
_VALUE = re.compile(
    r"(?P<image>data:image/|[^\n]*\.(?:png|jpe?g|gif|webp|bmp|tiff?)(?:\?\S*)?$)"
    r"|(?P<audio>data:audio/|[^\n]*\.(?:wav|mp3|flac|ogg|opus|m4a)(?:\?\S*)?$)"
    r"|(?P<video>data:video/|[^\n]*\.(?:mp4|avi|mov|mkv|webm)(?:\?\S*)?$)",
    re.IGNORECASE,
)
_PLURALS = {"image": "images are", "audio": "audio is", "video": "videos are", "attachment": "attachments are"}


@functools.lru_cache(maxsize=1024)
def kind_of_name(name: str) -> str | None:
    if fold(name) in ("imageid", "imgid"):  # a `video_id` mostly says where a comment was made
        return "image"
    return found.lastgroup if (found := _NAME.fullmatch(fold(name))) else None


def kind_of_value(value: Any) -> str | None:
    if isinstance(value, list):
        return kind_of_value(value[0]) if value else None
    if isinstance(value, dict):
        return kind_of_value(value.get("path") or value.get("url") or value.get("src"))
    return found.lastgroup if isinstance(value, str) and (found := _VALUE.match(value[:2000].strip())) else None


def not_read(kind: str, name: str) -> str:
    spelled = name if re.fullmatch(r"\w+", name) else fold(name)
    return f"{_PLURALS[kind]} not read; to train on the text alone, add data.ignore={spelled}"
