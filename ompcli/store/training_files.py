"""What a run's folder tells of its data: its labels, and files that old formats left unrecorded."""

from pathlib import Path

from ompcli.core.errors import InputError
from ompcli.core.specs import ModelConfig, TrainingFiles
from ompcli.data import load_split
from ompcli.data.folders import list_images
from ompcli.data.holdout import file_digests, record_files, training_rows
from ompcli.store.runs import RECORD, read_record


def run_labels(folder: Path) -> str | None:
    """Return the file that a run took as --labels."""
    record = read_record(folder)
    return str(record.settled["labels"]) if record and record.settled.get("labels") else None


def find_training_files(config: ModelConfig, folder: Path) -> TrainingFiles:
    """Return the run's training files, if its data is still where it was and can be told apart."""
    known, record = config.training_files, read_record(folder)
    if known.complete or config.format_version > 2 or not (record and record.own_data):
        return known
    root, count = record.own_data, config.training.get("images")
    try:
        listing = list_images(root, "train", format_2=True)
        files = list(listing.files)
        if not listing.is_split:
            files = [files[row] for row in training_rows(file_digests(files))]
        if record.settled.get("limit") == count and len(files) != count:
            draw = {name: record.settled[name] for name in ("limit", "seed")}
            split = load_split(root, "train", inputs=config.preprocessing, format_2=True, **draw)
            taken = split.taken_files() if split.digest() == record.data_digest else []
        elif len(files) != count:
            started = (folder / RECORD).stat().st_mtime_ns
            taken = [file for file in files if Path(str(file)).stat().st_mtime_ns <= started]
        else:
            taken = files
    except (InputError, OSError):
        return known
    if len(taken) == count:
        earlier = TrainingFiles(complete=not record.settled.get("init"))
        return record_files(file_digests(taken), earlier)
    return record_files(file_digests(files), known) if listing.is_split else known
