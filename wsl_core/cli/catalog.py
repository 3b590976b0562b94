"""Describes the installed components as JSON-serializable entries, for `wsl list`."""

from dataclasses import asdict, fields
from typing import Any, get_type_hints

from wsl_core.config.schema import HoldoutConfig, TrainingConfig
from wsl_core.errors import make_unknown_name_error
from wsl_core.plugins.file_loader import BASE_CLASS_NAMES, is_file_reference, load_file_spec
from wsl_core.plugins.options import Share, describe_allowed_values
from wsl_core.plugins.registry import SPEC_CATEGORIES, Plugin, get_category, get_registry
from wsl_core.plugins.specs import (
    AlgorithmSpec,
    BenchmarkSpec,
    LogUniform,
    MethodSpec,
    Preset,
    RegularizerSpec,
    SelectorSpec,
    Spec,
)

Entry = dict[str, Any]
TOPICS = (*SPEC_CATEGORIES, "plugins", "settings")


def list_entries(topic: str) -> list[Entry]:
    """Return every entry under `topic`, which is one of `TOPICS`."""
    if topic == "settings":
        entries = _describe_options(TrainingConfig) + _describe_options(HoldoutConfig)
        return [{"name": entry["key"], **entry} for entry in entries]
    if topic == "plugins":
        return list(map(_describe_plugin, get_registry().plugins))
    return [
        _describe_component(plugin.name, spec)
        if isinstance(spec, Spec)
        else _describe_benchmark(plugin.name, spec)
        for plugin, spec in get_registry().list_providers(SPEC_CATEGORIES[topic])
    ]


def find_entries(topic: str, name: str) -> list[Entry]:
    """Return the entries under `topic` for `name`, a registered name or `file.py:Class`."""
    if is_file_reference(name) and SPEC_CATEGORIES.get(topic) in BASE_CLASS_NAMES:
        return [_describe_component(name, load_file_spec(name, SPEC_CATEGORIES[topic]))]
    entries = list_entries(topic)
    if matches := [entry for entry in entries if entry["name"] == name]:
        return matches
    noun = SPEC_CATEGORIES[topic].NOUN if topic in SPEC_CATEGORIES else topic.removesuffix("s")
    raise make_unknown_name_error(noun, name, (entry["name"] for entry in entries))


def find_topic(name: str) -> str:
    """Return the first topic that contains `name`, a registered name or `file.py:Class`."""
    if is_file_reference(name):
        return get_category(load_file_spec(name))
    topics = {entry["name"]: topic for topic in reversed(TOPICS) for entry in list_entries(topic)}
    if name not in topics:
        raise make_unknown_name_error("topic or name", name, {*TOPICS, *topics})
    return topics[name]


def _describe_plugin(plugin: Plugin) -> Entry:
    return {
        "name": plugin.name,
        "summary": plugin.package,
        "provides": {
            category: [spec.name for spec in specs]
            for category, specs in plugin.specs_by_category.items()
        },
        "faults": plugin.errors,
    }


def _describe_benchmark(plugin_name: str, spec: BenchmarkSpec) -> Entry:
    return {
        "name": spec.name,
        "summary": spec.summary,
        "plugin": plugin_name,
        "recipe": spec.recipe,
        "seeds": spec.seeds,
        "trials": spec.trials,
        "cells": [asdict(cell) for cell in spec.cells],
    }


def _describe_component(plugin_name: str, spec: Spec) -> Entry:
    """Describe `spec`. An algorithm includes its default selector's and regularizer's options."""
    specs = [spec]
    if isinstance(spec, AlgorithmSpec):
        list_specs = get_registry().list_specs
        specs += [each for each in list_specs(SelectorSpec) if each.name == spec.selector]
        specs += [each for each in list_specs(RegularizerSpec) if each.name == spec.regularizer]
    return {
        "name": spec.name,
        "summary": spec.summary,
        "plugin": plugin_name,
        "citation": spec.citation,
        **({"setting": spec.setting} if isinstance(spec, MethodSpec) else {}),
        "replayable": spec.replayable,
        "space": {
            key: asdict(values) if isinstance(values, LogUniform) else list(values)
            for key, values in spec.space.items()
        },
        "options": [
            entry for each in specs for entry in _describe_options(each.options, f"{each.name}.")
        ],
        "presets": [_describe_preset(preset) for each in specs for preset in each.presets],
    }


def _describe_options(options_class: type, prefix: str = "") -> list[Entry]:
    type_hints = get_type_hints(options_class)
    return [
        {
            "key": prefix + field.name,
            "default": getattr(options_class(), field.name),
            "summary": field.metadata.get("help", ""),
            "takes": describe_allowed_values(type_hints[field.name], field),
        }
        for field in fields(options_class)
    ]


def _describe_preset(preset: Preset) -> Entry:
    return {
        "when": {key: value for key, value in vars(preset).items() if value and key != "values"},
        "values": {
            key: str(value) if isinstance(value, Share) else value
            for key, value in preset.values.items()
        },
    }
