"""The dependency rules of docs/architecture.md."""

import ast
import re
from graphlib import TopologicalSorter

import pytest
from support import ROOT

from multitask_bert.runs.manifest import TOP_LEVEL_MODULES

# From the lowest up. A module imports only from its own layer and from lower ones.
LAYERS = [
    ["base_bert", "bert", "datasets", "evaluation", "optimizer"],
    [".errors", ".files", ".log", ".distributed", ".validation", ".config"],
    [".data", ".encoders", ".backends"],
    [".tasks"],
    [".model", ".course_model", ".method_edits", ".course", ".runs"],
    [".inference"],
    [".training", ".analysis", ".export"],
    [".cli"],
    ["multitask_classifier"],
    [".__init__", ".__main__"],
]
LAYER_INDICES = {name: index for index, names in enumerate(LAYERS) for name in names}
PATHS = [*(ROOT / f"{name}.py" for name in TOP_LEVEL_MODULES), *ROOT.glob("multitask_bert/**/*.py")]
MODULES = [".".join(path.relative_to(ROOT).with_suffix("").parts) for path in PATHS]
SOURCES = {
    module.removeprefix("multitask_bert"): path.read_text("utf-8")
    for module, path in zip(MODULES, PATHS, strict=True)
}


def get_component(module):
    return re.match(r"\.?\w+", module)[0]


def find_imports(module):
    """The project's modules that `module` imports, also within functions."""
    names = []
    for node in ast.walk(ast.parse(SOURCES[module])):
        if isinstance(node, ast.Import):
            names += [[alias.name] for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            names += [[f"{node.module}.{alias.name}", node.module] for alias in node.names]
    imports = set()
    for alternatives in names:
        stems = [name.removeprefix("multitask_bert") for name in alternatives]
        candidates = [candidate for stem in stems for candidate in (stem, f"{stem}.__init__")]
        imports.update([candidate for candidate in candidates if candidate in SOURCES][:1])
    return imports


IMPORTS = {module: find_imports(module) for module in SOURCES}


def find_modules_matching(pattern):
    return {module for module, source in SOURCES.items() if re.search(pattern, source)}


def test_every_top_level_module_is_listed():
    assert {path.stem for path in ROOT.glob("*.py")} == {*TOP_LEVEL_MODULES, "hatch_build"}
    assert {"bert", ".config", ".tasks.base"} <= IMPORTS[".model"]


def test_no_module_imports_from_a_higher_layer():
    upward_imports = [
        (module, imported)
        for module, imports in IMPORTS.items()
        for imported in imports
        if LAYER_INDICES[get_component(imported)] > LAYER_INDICES[get_component(module)]
    ]
    assert not upward_imports


def test_imports_have_no_cycle():
    assert set(TopologicalSorter(IMPORTS).static_order()) == SOURCES.keys()


@pytest.mark.parametrize("component", [".tasks", ".runs", ".data"])
def test_component_does_not_import_the_backends(component):
    imports = [IMPORTS[module] for module in SOURCES if get_component(module) == component]
    assert ".backends" not in {get_component(imported) for imported in set().union(*imports)}


def test_no_task_kind_imports_another():
    names = "classification", "regression", "tagging", "question_answering", "embedding"
    kinds = {f".tasks.{name}" for name in names}
    kinds |= {".tasks.pretraining.masked_lm", ".tasks.pretraining.language_model"}
    assert {module for module in SOURCES if IMPORTS[module] & kinds} == {".tasks.__init__"}


def test_only_the_family_records_compare_model_types():
    modules = find_modules_matching(r"model_type (==|!=|in|not in) |[\"'](roberta|distilbert)[\"']")
    assert {get_component(module) for module in modules} == {"base_bert", ".encoders"}


def test_only_one_module_reads_the_rank_variables():
    assert find_modules_matching(r"\"(LOCAL_RANK|RANK|WORLD_SIZE)\"") == {".distributed"}


def test_only_the_backends_use_private_torch_calls():
    modules = find_modules_matching(r"torch\.(\w+\.)*_[a-zA-Z]|torch\.ops\.|\._version\b")
    assert {get_component(module) for module in modules} == {".backends"}
