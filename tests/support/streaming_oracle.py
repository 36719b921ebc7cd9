"""Run by the Python that has mosaicml-streaming: writes MDS in many forms, and reads ours."""

import json
import sys
from pathlib import Path

import numpy as np
from streaming import MDSWriter
from streaming.base.local import LocalDataset
from streaming.base.util import merge_index

INTEGERS = ["uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "int64"]


def padded(document, left=False):
    width = (400 - len(document), 0) if left else (0, 400 - len(document))
    return {"input_ids": np.pad(document, width), "attention_mask": np.pad(np.ones(len(document), np.uint8), width)}


# For each form: its columns, its writer's options, and a sample from a document.
FORMS = {
    **{
        dtype: ({"input_ids": f"ndarray:{dtype}"}, {}, lambda ids, dtype=dtype: {"input_ids": ids.astype(dtype)})
        for dtype in INTEGERS
    },
    "any_dtype": ({"input_ids": "ndarray"}, {}, lambda ids: {"input_ids": ids.astype(INTEGERS[len(ids) % 8])}),
    "two_axes": ({"input_ids": "ndarray:int64"}, {}, lambda ids: {"input_ids": ids[None]}),
    "fixed_neighbours": (
        {"a": "int", "input_ids": "ndarray:int64", "z": "float32"},
        {},
        lambda ids: {"a": 7, "input_ids": ids, "z": 0.5},
    ),
    "varying_neighbours": (
        {"a": "str", "id": "int", "input_ids": "ndarray:int64", "text": "str"},
        {},
        lambda ids: {"a": "é" * len(ids), "id": 1, "input_ids": ids, "text": "x" * int(ids[1])},
    ),
    "padded": ({"input_ids": "ndarray:int64:400", "attention_mask": "ndarray:uint8:400"}, {}, padded),
    "left_padded": ({"input_ids": "ndarray", "attention_mask": "ndarray"}, {}, lambda ids: padded(ids, left=True)),
    **{
        codec: (
            {"input_ids": "ndarray:int64"},
            {"compression": codec, "hashes": ["xxh64"]},
            lambda ids: {"input_ids": ids},
        )
        for codec in ("zstd:7", "gz", "bz2", "br:3", "snappy")
    },
    **{
        f"bytes_{dtype}": (
            {"input_ids": "bytes"},
            {},
            lambda ids, dtype=dtype: {"input_ids": ids.astype(dtype).tobytes()},
        )
        for dtype in ("int64", "uint32", "uint16")
    },
    "bytes_with_len": (
        {"input_ids": "bytes", "len": "int"},
        {},
        lambda ids: {"input_ids": ids.astype("uint16").tobytes(), "len": len(ids)},
    ),
    "bytes_padded": (
        {"input_ids": "bytes", "attention_mask": "bytes"},
        {},
        lambda ids: {name: values.astype("int64").tobytes() for name, values in padded(ids).items()},
    ),
    "text": (
        {"id": "str", "length": "int", "meta": "json", "score": "float32", "text": "str"},
        {"compression": "zstd"},
        lambda ids: {
            "id": "x",
            "length": len(ids),
            "meta": {"first": int(ids[1])},
            "score": np.float32(0.9),
            "text": " ".join(f"w{id}" for id in ids[1:-1]),
        },
    ),
}


def main(folder):
    documents = [np.array(document) for document in json.loads((folder / "documents.json").read_text())]
    for name, (columns, options, make_sample) in FORMS.items():
        with MDSWriter(out=str(folder / name), columns=columns, size_limit=8192, **options) as writer:
            for document in documents:
                writer.write(make_sample(document))
    for part, some in enumerate((documents[:30], documents[30:])):
        with MDSWriter(out=str(folder / "merged" / str(part)), columns={"input_ids": "ndarray:int64"}) as writer:
            for document in some:
                writer.write({"input_ids": document})
    merge_index([str(folder / "merged" / part / "index.json") for part in "01"], str(folder / "merged"))
    ours = LocalDataset(str(folder / "ours"))
    (folder / "read.json").write_text(json.dumps([ours[number]["input_ids"].tolist() for number in range(len(ours))]))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
