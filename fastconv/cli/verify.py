"""`fastconv verify`."""

import math
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from fastconv.arguments import Origin
from fastconv.cli.convert import Accept, Json, parse_options
from fastconv.cli.terminal import progress_bar, say, say_json, say_table, warn
from fastconv.errors import FastconvError, translated_os_errors
from fastconv.formats import detect
from fastconv.formats.base import COMMON_OPTIONS, Compare, Options
from fastconv.io.dtypes import FP32
from fastconv.lora.folders import find_source
from fastconv.notes import Notes, risks_named
from fastconv.pipeline.locate import locate
from fastconv.pipeline.source import Opened
from fastconv.run.machine import Machine
from fastconv.text import one_line

if TYPE_CHECKING:
    from fastconv.verify.comparison import Comparison

_SHOWN = 10


def verify(
    a: Annotated[str, Argument(metavar="A", help="A folder, a weights file or a Hugging Face model id.")],
    b: Annotated[str, Argument(metavar="B", help="Another, in any format and layout.")],
    config: Annotated[str | None, Option(metavar="FILE", help="A config.json for whichever has none.")] = None,
    src_opt: Annotated[list[str] | None, Option(metavar="KEY=VALUE", help="For whichever format has it.")] = None,
    accept: Accept = None,
    as_json: Json = False,
) -> None:
    """Check that two checkpoints are the same model. Exits with 1 if they are not."""
    from fastconv.verify.comparison import Discrepancy, PlainRunner, compare
    from fastconv.verify.pipelines import compare_other_components
    from fastconv.verify.tokenizers import differing_tokenizers

    options, accepted = parse_options(src_opt, "--src-opt"), risks_named(accept)
    with translated_os_errors(), PlainRunner(Machine.choose()) as runner, progress_bar() as bar:
        opened = [_open(source, config, options, runner.same) for source in (a, b)]
        known = {option.name for side in opened for option in (*side.format.options, *COMMON_OPTIONS)}
        if unknown := [name for name in options if name not in known]:
            raise FastconvError(f"--src-opt {unknown[0]}: neither format has this option.")
        result = compare(opened[0], opened[1], runner, progress=bar("verifying"))
        tokenizers = differing_tokenizers(opened[0], opened[1])
        compare_other_components(opened[0], opened[1], runner, result)
    result.differences[:0] = [Discrepancy("tokenizer", f"they differ in {name}") for name in tokenizers or ()]
    notes = Notes(
        warnings=[warning for side in opened for warning in side.notes.warnings],
        objections=[objection for side in opened for objection in side.notes.objections],
    )
    if result.same:  # As they were read, which an objection puts in doubt.
        notes.check_accepted(accepted)
    warnings = list(dict.fromkeys([*notes.warnings, *(objection.message for objection in notes.objections)]))
    warn(warnings)
    if as_json:
        lists: dict[str, Sequence[Any]] = {
            "differences": result.differences,
            "config": result.settings,
            "approximations": result.approximations,
        }
        summary = {"same": result.same, "exact": result.same and not result.approximations, "tensors": result.tensors}
        details = {name: [_plain(entry._asdict()) for entry in entries] for name, entries in lists.items()}
        say_json(summary | details | {"tokenizers_compared": tokenizers is not None, "warnings": warnings})
    else:
        if tokenizers is None:
            say("note: no tokenizers were compared, since they have none in common.")
        _describe(result)
    if not result.same:
        sys.exit(1)


def _open(source: str, config: str | None, options: Options, compare: Compare) -> Opened:
    path = locate(source)
    weights = find_source(path, Notes()).weights
    folder, file = (weights, None) if weights.is_dir() else (weights.parent, weights)
    format = detect(folder, file)
    known = {option.name for option in (*format.options, *COMMON_OPTIONS) if option.reading}
    has_own = any((format.model_folder(folder) / name).exists() for name in ("config.json", "fastconv.json"))
    own_options = {name: value for name, value in options.items() if name in known}
    return Origin(path, None, None if has_own else config, own_options).open(FP32, compare)


def _plain(entry: dict[str, object]) -> dict[str, object]:
    """JSON has no NaN, infinity or complex numbers."""
    odd = {
        name for name, v in entry.items() if isinstance(v, complex) or (isinstance(v, float) and not math.isfinite(v))
    }
    return {name: str(value) if name in odd else value for name, value in entry.items()}


def _describe(result: "Comparison") -> None:
    if result.approximations:
        rows = [(e.tensor, e.kind, f"{e.max_error:.3g}", f"{e.relative_error:.3%}") for e in result.approximations]
        say_table([("tensor", "stored as", "largest error", "relative error"), *rows], right=(2, 3))
    for setting in result.settings:
        say(one_line(f"config {setting.field}: {setting.a!r} and {setting.b!r}"))
    for difference in result.differences[:_SHOWN]:
        say(one_line(difference))
    if not result.same:
        more = f"; the first {_SHOWN} are shown, and --json lists all" if len(result.differences) > _SHOWN else ""
        say(f"different: {len(result.settings)} config fields and {len(result.differences)} tensors or files{more}")
    elif result.approximations:
        worst = max(entry.relative_error for entry in result.approximations)
        share = f"{len(result.approximations)} of {result.tensors} tensors"
        say(f"close: {share} differ by at most {worst:.3%}, as the way they are stored explains; the rest are equal")
    else:
        say(f"the same model: all {result.tensors} tensors have equal values")
