"""Run with a release's source on the path: stores one of each thing that its users keep.

The working folder has the models, and gets the results.
"""

import json
import sys
from pathlib import Path

import bevel
import bevel.litert
import bevel.onnxruntime
from bevel.farm.database import Database
from bevel.farm.state import Offered
from bevel.farm.tokens import Tokens
from bevel.tuning import search, trials


def store_artifacts():
    bevel.compile("network.onnx").save("cpu.bevel")
    bevel.compile("integers.onnx", target="cortex-m4").save("microcontroller.bevel")


def store_records():
    """One round of the real search, in which every candidate takes half the default's time."""
    propose, rounds = search.Search._proposals, iter([True])
    search.Search._proposals = lambda *given: propose(*given) if next(rounds, False) else {}
    search._SMALLEST_SHARE = 0
    trials.Trials.race = lambda _, build, choices, count: (dict.fromkeys(choices, 0.5), [0.5])
    bevel.tune("network.onnx", "records.jsonl", budget="1h", threads=1, progress=False)


def store_offload_folders():
    import onnxruntime

    bevel.onnxruntime.register()
    provider = bevel.onnxruntime.PROVIDER, {"artifacts_folder": "provider"}
    onnxruntime.InferenceSession("network.onnx", providers=[provider, "CPUExecutionProvider"])
    bevel.litert.delegate("dense.tflite", artifacts_folder="delegate")


def store_tracker_state():
    database = Database(Path("state"))
    tokens = Tokens(database, None)
    given = {name: tokens.add(name, name) for name in ("admin", "person", "viewer")}
    tokens.revoke("viewer")
    Path("tokens.json").write_text(json.dumps(given))
    database.keep_device(Offered("shelf", "pi", "admin", "aarch64-linux").row())
    failure = {"key": "pi", "device": "shelf", "holder": "person", "reason": "lost", "text": "?"}
    database.add_failure(failure)
    database.close()


if __name__ == "__main__":
    assert Path(bevel.__file__).is_relative_to(sys.argv[1]), "this is not the release's source"
    store_artifacts()
    store_records()
    store_offload_folders()
    store_tracker_state()
