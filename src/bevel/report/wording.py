"""The words for a record, which the terminal, the notebook and the page all share."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping

from bevel.report import Record
from bevel.support.text import show_bytes, show_count, show_milliseconds, show_shape

Facts = Mapping[str, object]  # One with an empty value is left out.

_PRODUCTS = (
    "Conv",
    "ConvTranspose",
    "Einsum",
    "Gemm",
    "MatMul",
    "BATCH_MATMUL",
    "CONV_2D",
    "DEPTHWISE_CONV_2D",
    "FULLY_CONNECTED",
    "TRANSPOSE_CONV",
)
_VIEWS = (
    "Expand",
    "Flatten",
    "Reshape",
    "Slice",
    "Split",
    "Squeeze",
    "Transpose",
    "Unsqueeze",
    "PAD",
    "RESHAPE",
    "SQUEEZE",
    "TRANSPOSE",
)

_UNITS = ("cycles", "instructions")  # What a microcontroller counts.
_LABELS_SHOWN = 10
_FILES_SHOWN = 20
LAYER_HEADINGS = ("error", "precision", "operator", "node")
PROFILE_FIGURES = ("ms", "share", "GFLOP/s", "of peak", "GB/s", "of memory")


def pairs(values: Mapping[str, object], between: str) -> str:
    return ", ".join(f"{name}{between}{value}" for name, value in values.items())


def shapes(record: Record) -> str:
    return pairs({name: show_shape(shape) for name, shape in record["shapes"].items()}, " ")


def of_timing(record: Record) -> Facts:
    median, mean, least, most, spread = (
        show_milliseconds(record[f"{name}_ms"]) for name in ("median", "mean", "min", "max", "std")
    )
    samples = show_count(len(record["samples_ms"]), "sample")
    return {
        **_conditions(record),
        **{unit: f"{record[unit]:,} in one run" for unit in _UNITS if unit in record},
        "median": median,
        "mean": f"{mean}, with a standard deviation of {spread}",
        "range": f"{least} to {most} in {samples} of {show_count(record['number'], 'run')}",
        "peak memory": _peak_memory(record),
    }


def _peak_memory(record: Record) -> str:
    if "clock_hz" in record:
        return f"{record['peak_memory_bytes']:,} bytes, with the stack and the agent"
    return f"{show_bytes(record['peak_memory_bytes'])}, for the whole agent"


def of_profile(record: Record) -> Facts:
    memory, cache = (record[f"peak_{kind}gigabytes_per_second"] for kind in ("", "cache_"))
    arithmetic = f"{rate(record['peak_gflops'])} GFLOP/s in float32"
    reading = f"{rate(memory)} GB/s from memory, {rate(cache)} from cache"
    peaks = {"measured peaks": f"{arithmetic}; {reading}"}
    totals = [show_milliseconds(record[f"{name}_ms"]) for name in ("kernels", "median")]
    for unit in (one for one in _UNITS if one in record):
        widest = f"{rate(record['peak_gflops'])} GFLOP/s and {rate(memory)} GB/s"
        peaks = {"nominal peaks": f"{widest}, at the widest multiply-add or load in each cycle"}
        counts = sum(row["counters"][unit] for row in record["rows"]), record[unit]
        totals = [f"{count:,} {unit}, {time}" for count, time in zip(counts, totals, strict=True)]
    return {
        **_conditions(record),
        **peaks,
        "all kernels": totals[0],
        "whole model": totals[1],
        "counters": " ".join(record["notes"]),
    }


def _of_board(record: Record) -> Facts:
    free = record.get("free_memory_bytes")
    return {
        "device": f"{record['device']}{', emulated' * record['is_emulated']}",
        "name": record.get("name"),
        "target": record["target"],
        "features": " ".join(record["features"]),
        "clock": not record["is_emulated"] and _megahertz(record),
        "RAM": f"{record['ram_bytes']:,} bytes" + (f", {free:,} for a model" if free else ""),
        "flash": f"{record['flash_bytes']:,} bytes",
    }


def of_device(record: Record) -> Facts:
    if "clock_hz" in record:
        return _of_board(record)
    level = f", API level {record['api_level']}" * bool(record["api_level"])
    cores, big = len(record["cores"]), len(record["big_cores"])
    caches = {f"L{at}": f"{size // 1024:,} KiB" for at, size in record["cache_bytes"].items()}
    free = record.get("free_memory_bytes")
    return {
        "device": f"{record['device']}{', emulated' * record['is_emulated']}",
        "name": record.get("name"),
        "target": record["target"],
        "system": f"{record['system'].capitalize()}{level}, kernel {record['release']}",
        "features": " ".join(record["features"]),
        "cores": f"{cores}{f', of which {big} are big' * (big < cores)}",
        "threads": f"{record['threads']} by default",
        "caches": pairs(caches, " "),
        "free memory": free is not None and show_bytes(free),
    }


def of_memory(record: Record) -> Facts:
    """A microcontroller's figures are to the byte."""
    is_static, parts = (
        record["stack_bytes"] is not None,
        ("code", "weights", "flash", "arena", "ram"),
    )
    show = "{:,} bytes".format if is_static else show_bytes
    code, weights, flash, arena, ram = (show(record[f"{part}_bytes"]) for part in parts)
    stored = f"{flash}: {weights} of weights, {code} of code"
    if not is_static:
        working = f"{ram}: {arena} of arena, and the inputs and outputs"
        return {"stored": stored, "working memory": working}
    state = ", and the state" * (ram != arena)
    return {
        "RAM": f"{ram}: the arena, with inputs, outputs and scratch memory{state}",
        "stack": f"at most {show(record['stack_bytes'])}",
        "flash": stored,
    }


def of_tuning(record: Record) -> Facts:
    default, tuned = record["default_seconds"], record["tuned_seconds"]
    failures = {name: record[name] for name in ("wrong", "crashed", "hung") if record[name]}

    def show(seconds: float) -> str:
        if not record["clock_hz"]:
            return show_milliseconds(1e3 * seconds)
        unit = "instructions under emulation" if record["is_emulated"] else "cycles"
        return f"{round(seconds * record['clock_hz']):,} {unit}"

    gain = f"{show(tuned)}, which is {1 - tuned / default:.1%} less"
    no_gain = "nothing was found that is reliably faster"
    if not (record["measured"] or failures):
        no_gain = "no candidate was timed: the budget is too short, or none is left to try"
    return {
        "default": show(default),
        "tuned": gain if record["improved"] else no_gain,
        "kernels": f"{record['improved']} of {record['workloads']} improved",
        "candidates": f"{record['measured']} timed"
        + f", on {record['devices']} devices" * (record["devices"] > 1),
        "rejected": ", ".join(f"{count} {name}" for name, count in failures.items()),
        "records": record.get("records"),
        "notes": "\n".join(record["notes"]),
    }


def record_use(use: Record) -> str:
    reasons = {
        "outdated": "whose schedule Bevel no longer has (tune again)",
        "for_other_layers": "for layers or shapes that this model does not have",
        "for_other_targets": "for other targets",
        "too_new": "from a newer Bevel",
        "torn": "torn or unreadable",
    }
    passed = ", ".join(f"{use[name]} {reason}" for name, reason in reasons.items() if use[name])
    used = f"Used {show_count(use['used'], 'tuning record')}"
    if passed:
        return f"{used}; passed over {passed}."
    return f"{used}." if use["used"] else f"{used}: no finished search has found a faster schedule."


def of_comparison(record: Record) -> Facts:
    tolerance = f"{record['tolerance']:g} of each output's largest value"
    return {"reference": record["reference"], "inputs": shapes(record), "tolerance": tolerance}


def _gap(difference: Record) -> str:
    error = float(difference["error"])
    return f"{error:.1e}" if math.isfinite(error) else "not equal"


def differences(record: Record) -> list[tuple[str, str, str]]:
    return [
        (one["tensor"], _gap(one), "agrees" if one["passed"] else "DIFFERS")
        for one in record["outputs"]
    ]


def verdict(record: Record) -> str:
    if first := record["first_difference"]:
        where = f"the {first['operator']} node {first['node']!r}, in its output {first['tensor']!r}"
        return f"The first layer that differs is {where}: {_gap(first)}."
    if all(output["passed"] for output in record["outputs"]):
        return ""
    return "No layer differs when each is kept apart, so the cause is in fusion."


def slowest(record: Record, top: int) -> tuple[list[Record], str]:
    """That many rows, or all for 0, and a sentence about the rest."""
    rows = sorted(record["rows"], key=lambda row: -row["seconds"])
    shown, rest = (rows[:top], rows[top:]) if top else (rows, [])
    share = sum(row["share"] for row in rest)
    return shown, f"And {share:.1%} in {show_count(len(rest), 'more kernel')}." * bool(rest)


def counter_names(record: Record) -> list[str]:
    return [name for row in record["rows"][:1] for name in row["counters"]]


def figures(row: Record) -> list[str]:
    """Under `PROFILE_FIGURES`, and then the counters."""
    arithmetic = [rate(row["gflops"]), f"{row['share_of_peak']:.0%}"]
    return [
        f"{1e3 * row['seconds']:.3f}",
        f"{row['share']:.1%}",
        *(arithmetic if row["operations"] else ["", ""]),
        rate(row["gigabytes_per_second"]),
        f"{row['share_of_bandwidth']:.0%}",
        *(f"{count:,}" for count in row["counters"].values()),
    ]


def main_first(row: Record) -> list[tuple[str, str]]:
    """Operators and names, led by the node that does most, and not by a view in front of it."""
    pairs = list(zip(row["operators"], row["nodes"], strict=True))
    return sorted(pairs, key=lambda pair: (pair[0] not in _PRODUCTS, pair[0] in _VIEWS))


def operators(row: Record) -> str:
    return "+".join(operator for operator, _ in main_first(row)) or "copy"


def nodes(row: Record) -> str:
    """The main one by name, and the rest by operator."""
    first, *fused = main_first(row) or [("copy", "")]
    return " ".join([*first, *(f"+{operator}" for operator, _ in fused)]).rstrip()


def row_shapes(row: Record) -> str:
    inputs = " ".join(map(show_shape, row["input_shapes"]))
    return f"{inputs} \N{RIGHTWARDS ARROW} {show_shape(row['shape'])}".lstrip()


def rate(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}" if value >= 1 else f"{value:.2f}"


def _conditions(record: Record) -> Facts:
    sizes, threads = pairs(record["open_dimensions"], "="), show_count(record["threads"], "thread")
    return {
        "running on": f"{record['device']}: {record['target']}, {threads}",
        "emulated": record["is_emulated"] and _emulation(record),
        "clock": "cycles" in record and _megahertz(record),
        "inputs": shapes(record),
        "open sizes": sizes and f"{sizes} (choose others with --typical-shape)",
    }


def _emulation(record: Record) -> str:
    if "instructions" not in record:
        return "these times say nothing about real hardware"
    nominal = f"Times assume one in each cycle, at {_megahertz(record)}"
    return f"these are instructions, not cycles on a board. {nominal}"


def _megahertz(record: Record) -> str:
    return f"{record['clock_hz'] / 1e6:g} MHz"


def type_of(tensor: Record) -> str:
    grid = (
        f" (scale {tensor['scale']:.6g}, zero point {tensor['zero_point']})"
        if tensor["scale"]
        else ""
    )
    return f"{tensor['type']}{grid}"


def form(record: Record) -> str:
    labels = record["labels"]
    listed = ", ".join(map(repr, labels[:_LABELS_SHOWN])) + ", ..." * (len(labels) > _LABELS_SHOWN)
    text = {
        "strings": f"strings, by their positions in {listed}",
        "maps": f"a map for each row, with the keys {listed}",
        "map": "a map, with its keys in .keys",
        "sequence": f"a list of {show_count(record['length'], 'array')}",
        "ragged": "a list of arrays, with the start and the shape of each in .table",
        "squeezed": "an array, without the axes for which .axes is false",
        "tensor": "an array",
    }[record["kind"]]
    return text + ", or None where .present is false" * bool(record["is_optional"])


def share(error: float) -> str:
    return f"{100 * error:.3g}%"


def skipped_files(record: Record) -> str:
    shown, rest = record["skipped"][:_FILES_SHOWN], record["skipped"][_FILES_SHOWN:]
    more = f" and {len(rest)} more" if rest else ""
    return f"These are no samples, and were skipped: {', '.join(shown)}{more}." if shown else ""


def layer_errors(record: Record) -> list[tuple[str, ...]]:
    return [
        (share(one["error"]), one["precision"], one["operator"], one["node"])
        for one in record["layers"]
    ]


def of_quantization(record: Record) -> Facts:
    aside = record["samples_set_aside"]
    judged = f"{show_count(aside, 'sample')} set aside" if aside else "the same samples"
    return {
        "calibrated on": show_count(record["samples"], "sample"),
        "layers": pairs(Counter(one["precision"] for one in record["layers"]), " "),
        "output error": f"{share(record['error'])} (root mean square), on {judged}",
        "files": skipped_files(record),
    }
