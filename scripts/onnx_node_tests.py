"""Run ONNX's own node tests for every operator that sentei reads, and print the table for docs/onnx.md.

    python scripts/onnx_node_tests.py [--reference] [--verbose] [OPERATOR ...]

The tests pass weights and shapes as inputs; those that sentei needs in advance are given as `constants`. Results are
rounded to the test's dtype and held to its own tolerances. The run fails if an answer differs for no known reason.
"""

import argparse
import re
import sys
import tempfile
import warnings
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
import onnx
from onnx.backend.test.case.node import collect_testcases

import sentei
from sentei.graph.evaluate import evaluate
from sentei.interchange.onnx_in import OPERATORS, MissingFeaturesError, read_onnx

# Tests whose answer differs for a known reason. They are counted as differing, but do not fail the run.
KNOWN = {
    r"attention_\w*causal_bf16": "the test rounds every step to bfloat16",
    r"averagepool_3d_dilations_large_count_include_pad_is_1_ceil": "the overhang of `ceil_mode` is not counted",
    r"log1p_near_negative_one_float64": "the input rounds to -1 in float32",
    r"logsoftmax_small_log_probability": "gives 0 for values within 6e-8 of 0",
}
PLAINER = {"input 6": "`nonpad_kv_seqlen`", "output 3": "`qk_matmul_output`", "output 1": "`Indices`"}


def as_array(data):
    return onnx.numpy_helper.to_array(data) if isinstance(data, onnx.TensorProto) else data


def widened(x):
    """NumPy has no bfloat16 of its own, so a caller passes float32."""
    return x.astype(np.float32) if str(getattr(x, "dtype", "")) == "bfloat16" else x


def answer(path, inputs, reference):
    """The outputs, with as few inputs fixed as will do."""
    constants = {}
    while True:
        free = {name: x for name, x in inputs.items() if name not in constants}
        try:
            graph = read_onnx(path, constants=constants)
            break
        except MissingFeaturesError as error:
            if not error.inputs:
                raise
            constants |= {name: inputs[name] for name in error.inputs}
    if reference:
        return evaluate(graph, [np.asarray(x) for x in free.values()])
    outputs = sentei.compile(path, constants=constants)(*free.values())
    return outputs if isinstance(outputs, tuple) else [outputs]


def run_case(case, path, reference=False):
    """One of "passed", "refused", "differs" and "failed", and the reason."""
    onnx.save(case.model, path)
    inputs, expected = ([as_array(x) for x in part] for part in case.data_sets[0])
    try:
        outputs = answer(
            path, dict(zip((x.name for x in case.model.graph.input), map(widened, inputs), strict=True)), reference
        )
        for got, want in zip(outputs, map(np.asarray, expected), strict=True):
            assert got.shape == want.shape, f"shape {got.shape}, not {want.shape}"
            assert (got.dtype.kind in "ib") == (want.dtype.kind in "ib"), f"{got.dtype}, not {want.dtype}"
            rounded = got.astype(want.dtype).astype(np.float64)
            np.testing.assert_allclose(rounded, want.astype(np.float64), case.rtol, case.atol)
    except sentei.UnsupportedError as error:
        return "refused", short_reason(error)
    except Exception as error:
        for pattern, reason in KNOWN.items():
            if isinstance(error, AssertionError) and re.search(pattern, case.name):
                return "differs", reason
        return "failed", " ".join(f"{type(error).__name__}: {error}".split())[:400]
    return "passed", ""


def short_reason(error):
    text = error.features[0] if isinstance(error, MissingFeaturesError) else str(error)
    if re.search(r"(tensors of|arithmetic on|output of) \w+", text):
        return "dtypes"
    if re.search("sequence|Optional|not a tensor", text):
        return "sequences or optionals as inputs or outputs"
    text = text.split(" with ", 1)[-1]
    return PLAINER.get(text) or re.sub(r"(\w+)=\S+", r"`\1`", text)


def cases_by_operator():
    with warnings.catch_warnings(action="ignore"):
        cases = collect_testcases()
    grouped = defaultdict(list)
    for case in cases:
        if "_expanded" not in case.name and case.model.graph.node[0].domain in ("", "ai.onnx"):
            grouped[case.model.graph.node[0].op_type].append(case)
    return grouped


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("operators", nargs="*", default=sorted(OPERATORS))
    parser.add_argument("--reference", action="store_true", help="run the graphs in NumPy, without compiling them")
    parser.add_argument("--verbose", action="store_true", help="say why each test was refused")
    arguments = parser.parse_args()
    cases, totals, complete, untested = cases_by_operator(), Counter(), [], []
    print("| operator | passed | refused | differ | why |\n| --- | --- | --- | --- | --- |")
    with tempfile.TemporaryDirectory() as folder, np.errstate(all="ignore"):
        for name in arguments.operators:
            counts, reasons = Counter(), set()
            for case in cases[name]:
                outcome, reason = run_case(case, Path(folder, "model.onnx"), arguments.reference)
                counts[outcome] += 1
                reasons |= {reason} if reason else set()
                if outcome == "failed" or (reason and arguments.verbose):
                    print(f"{case.name} {outcome}: {reason}", file=sys.stderr)
            totals += counts
            if not counts:
                untested.append(name)
            elif counts["passed"] == counts.total():
                complete.append(f"{name} ({counts['passed']})")
            else:
                figures = f"{counts['passed']} | {counts['refused']} | {counts['differs'] + counts['failed']}"
                print(f"| {name} | {figures} | {'; '.join(sorted(reasons))} |")
    print(f"\nEvery test passes for: {', '.join(complete)}.\n\nONNX has no node test of: {', '.join(untested)}.\n")
    print(f"onnx {onnx.__version__}, {len(arguments.operators)} operators: {dict(totals)}")
    return int(totals["failed"] > 0)


if __name__ == "__main__":
    sys.exit(main())
