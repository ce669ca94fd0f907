"""Finds the files that a run of format 1 or 2 was trained on, as it did not record them."""

from pathlib import Path

from ompcli.core.errors import InputError
from ompcli.core.specs import ModelConfig, TrainingFiles
from ompcli.data import load_split
from ompcli.data.folders import list_images
from ompcli.data.holdout import record_files, training_rows
from ompcli.store.runs import RECORD, read_record


def find_training_files(config: ModelConfig, folder: Path) -> TrainingFiles:
    """Return the run's training files, if its data is still where it was and can be told apart."""
    known, record = config.training_files, read_record(folder)
    if known.complete or config.format_version > 2 or not (record and record.own_data):
        return known
    root, count = record.own_data, config.training.get("images")
    try:
        listing = list_images(root, "train", format_2=True)
        files = listing.files
        if not listing.is_split:
            files = [files[row] for row in training_rows(files)]
        if record.settled.get("limit") == count and len(files) != count:
            draw = {name: record.settled[name] for name in ("limit", "seed")}
            split = load_split(root, "train", inputs=config.preprocessing, format_2=True, **draw)
            taken = split.taken_files() if split.digest() == record.data_digest else []
        elif len(files) != count:
            started = (folder / RECORD).stat().st_mtime_ns
            taken = [file for file in files if file.stat().st_mtime_ns <= started]
        else:
            taken = files
    except (InputError, OSError):
        return known
    if len(taken) == count:
        return record_files(taken, TrainingFiles(complete=not record.settled.get("init")))
    return record_files(files, known) if listing.is_split else known
