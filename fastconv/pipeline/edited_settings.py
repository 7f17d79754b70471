"""A format's own settings may contradict the record's config, or a given one. They say what was trained."""

from __future__ import annotations

from dataclasses import replace

from fastconv.errors import FastconvError
from fastconv.families import describe
from fastconv.formats.base import Checkpoint, Format
from fastconv.formats.record import RECORD
from fastconv.notes import Notes, Risk
from fastconv.planning.model import Model
from fastconv.settings.compare import Difference, differences
from fastconv.settings.fields import edited
from fastconv.settings.values import Role, Settings, Values


def with_own_settings(format: Format, checkpoint: Checkpoint, notes: Notes) -> Checkpoint:
    """`checkpoint` has the record's config. It gets whatever was changed in the format's own settings since."""
    if not checkpoint.settings:
        return checkpoint
    try:
        model = describe(checkpoint.config, RECORD)
        format.check(model)
        own, changes = _changes(format, checkpoint, model, Role.COMPUTED, Role.ADVISORY)
    except FastconvError as error:
        _object(checkpoint, RECORD, str(error), notes)
        return checkpoint
    if not changes:
        return checkpoint
    notes.remarks.append(f"{checkpoint.config_origin} wins over {RECORD}: {', '.join(map(str, changes))}.")
    wanted = model.settings | _values(own, changes)
    config = edited(checkpoint.config, model.statement.fields, model.settings, wanted)
    return replace(checkpoint, config=config, rebuilt_from=wanted)


def with_unsaid_settings(model: Model, rebuilt_from: Settings) -> Model:
    """A model whose config was made from a format's settings keeps those that the config cannot say."""
    return replace(model, beyond_config=_values(rebuilt_from, differences(rebuilt_from, model.settings)))


def check_given_config(format: Format, checkpoint: Checkpoint, model: Model, given: str, notes: Notes) -> None:
    """Objects if it overrules the format's own settings. `model` is that of the config, and `given` its origin."""
    if not checkpoint.settings:
        return
    try:
        _, changes = _changes(format, checkpoint, model, Role.COMPUTED)
    except FastconvError as error:
        _object(checkpoint, given, str(error), notes)
        return
    if changes:
        _object(checkpoint, given, f"it has {', '.join(map(str, changes))}.", notes)


def _changes(format: Format, checkpoint: Checkpoint, model: Model, *roles: Role) -> tuple[Settings, list[Difference]]:
    """A format holds only some settings, so its own are compared with what it would write, not with the config."""
    own = format.stated_settings(checkpoint.settings or {}, model)
    found = differences(own, format.settings_read_back(model), roles)
    return own, [change for change in found if change.setting in own]


def _values(settings: Settings, chosen: list[Difference]) -> Values:
    return {one.setting: settings.values.get(one.setting, one.setting.usual) for one in chosen}


def _object(checkpoint: Checkpoint, config: str, fault: str, notes: Notes) -> None:
    notes.refuse_unless_accepted(
        Risk.LOST_SETTINGS,
        f"{checkpoint.config_origin} disagrees with {config}: {fault} Correct one of them; otherwise the config wins.",
    )
