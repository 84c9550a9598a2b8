"""Runs in the peers' environment, and prints what they read.

It takes an exported folder, or a Croissant file for `mlcroissant` alone.
"""

import json
import sys
from pathlib import Path

import datasets
import mlcroissant
from huggingface_hub import DatasetCard


def from_croissant(record):
    """Its keys start with the record set's name, and it gives text as bytes."""
    return {
        key.partition("/")[2]: value.decode() if isinstance(value, bytes) else value
        for key, value in record.items()
    }


def read_croissant(file):
    croissant = mlcroissant.Dataset(file)
    names = [record_set.id for record_set in croissant.metadata.record_sets]
    return [from_croissant(record) for name in names for record in croissant.records(name)]


def read_folder(folder):
    croissant = mlcroissant.Dataset(folder / "croissant.json")  # which validates it
    return {
        "datasets": datasets.load_dataset(str(folder), split="train").to_list(),
        "streamed": list(datasets.load_dataset(str(folder), split="train", streaming=True)),
        "croissant": [from_croissant(record) for record in croissant.records("episodes")],
        "warnings": sorted(croissant.metadata.issues.warnings),
        "names": [croissant.metadata.name, DatasetCard.load(folder / "README.md").data.pretty_name],
    }


if __name__ == "__main__":
    path = Path(sys.argv[1])
    print(json.dumps(read_folder(path) if path.is_dir() else read_croissant(path)))
