"""Mutation testing of the behaviour job: `python -m tests.inference.mutations SEED COUNT`.

Each mutant is one automatic edit of the inference code, on a line that `workload.py` executes. It
is unnoticed if a result of that workload has another value, but the same key after
`hedgelens behaviour`. This process never imports the package, so that each forked worker imports
the mutated copy.
"""

import ast
import collections
import importlib
import multiprocessing
import os
import random
import shutil
import signal
import sys
import tempfile
from pathlib import Path

from tests.cache.source_edits import FUNCTIONS, list_mutations, unparse_with_mutation

ROOT = Path(__file__).parents[2]
MUTATED_FILES = (
    *("models/*.py", "backend/*.py", "inference/*.py", "datasets/activations/*.py"),
    *("probing/word_lists.py", "cache/mapped_arrays.py", "cache/shards.py"),
)
# These compute keys, define the job, or need a network.
SKIPPED_FILES = ("code_keys.py", "random_models.py", "hub*.py", "installer.py")
PRELOADED_MODULES = (
    *("pandas", "pyarrow.parquet", "pydantic.main", "jinja2.sandbox", "gguf", "regex", "tqdm"),
    *("tokenizers", "ml_dtypes", "safetensors.numpy", "filelock", "unittest.mock", "joblib"),
)
# Other variables, arguments and strings mostly give a mutant that only raises an exception.
KIND_WEIGHTS = {"Name": 0.1, "Call": 0.1, "Constant": 0.3, "number": 2, "BinOp": 2}
TIMEOUT_CPU_SECONDS = 30


class Sandbox:
    """A copy of the package in `directory`, and a way to run functions on it."""

    def __init__(self, directory):
        self.directory, self.package = directory, directory / "analysis/hedgelens"
        for name in ("analysis", "native"):
            shutil.copytree(ROOT / name, directory / name)

    def run(self, function, *arguments):
        """Return `function(directory, *arguments)` from a forked worker, or None if it fails."""
        receiver, sender = multiprocessing.Pipe(duplex=False)

        def work():
            signal.setitimer(signal.ITIMER_PROF, TIMEOUT_CPU_SECONDS)
            os.environ["GGML_NO_BACKTRACE"] = "1"
            sys.path.insert(0, str(self.directory / "analysis"))
            with (self.directory / "log.txt").open("w") as log:
                os.dup2(log.fileno(), 2)
            sender.send(function(self.directory, *arguments))

        worker = multiprocessing.get_context("fork").Process(target=work)
        worker.start()
        sender.close()
        try:
            return receiver.recv()
        except EOFError:
            return None
        finally:
            worker.join()

    def write_source(self, path, source):
        path.write_text(source, encoding="utf-8")
        for compiled_path in path.parent.glob(f"__pycache__/{path.stem}.*"):
            compiled_path.unlink()


def write_inputs(directory):
    from tests.inference import workload

    (directory / "inputs").mkdir()
    workload.write_inputs(directory / "inputs")
    return True


def run_workload(directory, cases):
    from hedgelens.backend.native import load_native_library
    from tests.inference import workload

    load_native_library()
    with tempfile.TemporaryDirectory(dir=directory) as scratch_directory:
        os.environ |= {"HEDGELENS_HOME": scratch_directory, "HEDGELENS_THREADS": "1"}
        return workload.run_workload(directory / "inputs", Path(scratch_directory), cases)


def trace_workload(directory):
    """Return the results, and the cases that execute each line, by path and line number."""
    from hedgelens.cache.source_coverage import measure_coverage

    with measure_coverage(directory / "analysis") as import_coverage:
        from tests.inference import workload
    results, cases_by_line = {}, {}
    for case in workload.CASES:
        with measure_coverage(directory / "analysis") as coverage:
            results |= run_workload(directory, [case])
        for path, file in list(coverage.items()):
            for line in file.lines | import_coverage[path].lines:
                cases_by_line.setdefault(path, {}).setdefault(line, []).append(case)
    return results, cases_by_line


def run_job(directory):
    from hedgelens.inference.behaviour import job

    return {str(part): digests for part, digests in job.run_job()["parts"].items()}


def has_changed_outputs(directory, part_lists, baseline_parts):
    """Return whether each list has a part with a changed output. This is quicker than `run_job`."""
    from hedgelens.inference.behaviour import job

    with job.open_workspace() as workspace:
        for name, part in job.JOB_PARTS.items():
            is_needed = any(name in parts for parts in part_lists)
            if is_needed and job.run_part(part, workspace) != baseline_parts[name]["output"]:
                part_lists = [parts for parts in part_lists if name not in parts]
    return not part_lists


def sample_mutation(tree, executed_lines, rng):
    """Return an edit of a constant, an operator, a variable, a call, a condition or a statement.

    Code that only decides whether to raise is skipped, since it computes no value.
    """
    mutations_by_kind = collections.defaultdict(list)
    pending = [(tree, [])]
    while pending:
        node, local_names = pending.pop()
        is_docstring = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
        if is_docstring or isinstance(node, ast.Raise | ast.Assert | ast.arg):
            continue
        if isinstance(node, ast.If) and isinstance(node.body[-1], ast.Raise):
            continue
        if isinstance(node, FUNCTIONS):
            names = (item for item in ast.walk(node) if isinstance(item, ast.Name))
            local_names = sorted({name.id for name in names if isinstance(name.ctx, ast.Store)})
        annotations = getattr(node, "annotation", None), getattr(node, "returns", None)
        children = (child for child in ast.iter_child_nodes(node) if child not in annotations)
        pending += [(child, local_names) for child in children]
        if getattr(node, "lineno", None) not in executed_lines:
            continue
        if not isinstance(node, ast.Name) or node.id in local_names:
            for mutation in list_mutations([node], local_names):
                is_number = type(getattr(node, "value", None)) in (int, float)
                mutations_by_kind["number" if is_number else type(node).__name__].append(mutation)
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
            mutations_by_kind["deletion"].append((node, "value", ast.Constant(None)))
    if not mutations_by_kind:
        return None
    kinds = sorted(mutations_by_kind)
    [kind] = rng.choices(kinds, [KIND_WEIGHTS.get(kind, 1) for kind in kinds])
    return rng.choice(mutations_by_kind[kind])


def describe_mutation(mutation):
    node = mutation[0]
    before, after = ast.unparse(node), unparse_with_mutation(node, mutation)
    return f"{node.lineno}: {before.splitlines()[0][:70]} -> {after.splitlines()[0][:70]}"


def judge_mutant(sandbox, cases, baseline_results, baseline_parts):
    """Return the outcome of the mutant in `sandbox`, and the results that it changes unnoticed."""
    results = sandbox.run(run_workload, cases)
    changed = {
        name: parts
        for name, (value_hash, parts) in (results or {}).items()
        if value_hash and name in baseline_results and value_hash != baseline_results[name][0]
    }
    if not changed:
        is_complete = results and results.keys() <= baseline_results.keys()
        return "same values" if is_complete else "only raises", []
    is_noticed = sandbox.run(has_changed_outputs, list(changed.values()), baseline_parts)
    if is_noticed:
        return "noticed by output", []
    parts = None if is_noticed is None else sandbox.run(run_job)
    if parts is None:  # The table is not written, so all inference source stays in every key.
        return "noticed by failure of the job", []
    unnoticed = [
        name
        for name, part_names in changed.items()
        if all(parts[part] == baseline_parts[part] for part in part_names)
    ]
    return "UNNOTICED" if unnoticed else "noticed by source", unnoticed


def run_mutations(directory, seed, count):
    """Judge `count` mutants, spread over the modules by executed lines, and count the outcomes."""
    for module in PRELOADED_MODULES:
        importlib.import_module(module)
    sandbox, rng = Sandbox(directory), random.Random(seed)
    assert sandbox.run(write_inputs), (directory / "log.txt").read_text()
    baseline_results, cases_by_line = sandbox.run(trace_workload)
    errors = {name: error for name, (value, error) in baseline_results.items() if not value}
    assert not errors, errors
    baseline_parts = sandbox.run(run_job)
    paths = [
        path
        for pattern in MUTATED_FILES
        for path in sorted(sandbox.package.glob(pattern))
        if not any(map(path.match, SKIPPED_FILES))
    ]
    outcomes = collections.Counter()
    line_counts = [len(cases_by_line.get(path, ())) for path in paths]
    while outcomes.total() < count:
        [path] = rng.choices(paths, line_counts)
        source = path.read_text(encoding="utf-8")
        tree = ast.parse(source)
        if mutation := sample_mutation(tree, cases_by_line.get(path, ()), rng):
            sandbox.write_source(path, unparse_with_mutation(tree, mutation))
            cases = cases_by_line[path][mutation[0].lineno]
            outcome, unnoticed = judge_mutant(sandbox, cases, baseline_results, baseline_parts)
            sandbox.write_source(path, source)
            outcomes[outcome] += 1
            print(f"{outcome}: {path.name}:{describe_mutation(mutation)}", *unnoticed, flush=True)
    return outcomes


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        counts = run_mutations(Path(temporary_directory), *map(int, sys.argv[1:]))
    print(dict(counts))
    sys.exit(bool(counts["UNNOTICED"]))
