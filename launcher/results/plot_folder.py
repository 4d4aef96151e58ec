"""Putting plots in a folder of the user's, where they replace earlier plots and nothing else."""

import shutil
from collections.abc import Sequence
from pathlib import Path

from launcher import files
from launcher.errors import RequestError, refusing_os_errors

SIGNATURE = "Retorta report"


def check_plot_folder(folder: Path) -> None:
    if folder.exists() and not folder.is_dir():
        raise RequestError(f"{folder} is not a folder: choose another with --plots.")


def deliver_plots(drawn: Path, folder: Path) -> list[Path]:
    """Copy the files of `drawn`: all, or none if any would replace a file of the user's."""
    targets = {source: folder / source.name for source in sorted(drawn.iterdir())}
    with refusing_os_errors(f"write to {folder}", "choose another folder with --plots"):
        if foreign := next((path for path in targets.values() if path.exists() and not _is_ours(path)), None):
            raise RequestError(f"{foreign} exists and is not one of Retorta's plots: move it, or change --plots.")
        for source, target in targets.items():
            folder.mkdir(parents=True, exist_ok=True)
            draft = files.draft_beside(target)
            try:
                shutil.copyfile(source, draft)
                draft.replace(target)
            finally:
                draft.unlink(missing_ok=True)
    return list(targets.values())


def describe_plots(written: Sequence[Path], folder: Path) -> str:
    if not (names := list(dict.fromkeys(path.stem for path in written))):
        return "There is nothing to plot yet."
    return "\n  ".join([f"Wrote to {folder}, each as .pdf, .png and .csv:", *names])


def _is_ours(path: Path) -> bool:
    """A CSV has no place for a signature, so the pictures beside it speak for it."""
    signed = [path.with_suffix(".pdf"), path.with_suffix(".png")] if path.suffix == ".csv" else [path]
    return path.is_file() and any(file.is_file() and SIGNATURE.encode() in file.read_bytes() for file in signed)
