import pytest

import purgeline
from purgeline.recipes import RECIPES
from purgeline.warehouse.errors import DataError
from purgeline.warehouse.lock import read_lock
from purgeline.workspace.graph import WorkspaceGraph
from purgeline.workspace.scaffold import write_workspace

DATASET = "datasets:\n  btc: {files: bars.csv, interval: 15m}\n"


def load_graph(root, text):
    (root / "purgeline.yaml").write_text(text)
    return WorkspaceGraph(root)


def load_study_graph(root, extra="", recipe="quantile-lab"):
    return load_graph(root, f"{DATASET}studies:\n  lab: {{recipe: {recipe}, dataset: btc, {extra}}}\n")


def test_steps_have_the_expected_parents_descriptions_and_checks(tmp_path):
    steps = load_study_graph(tmp_path, "models: [location-scale-tokens], regimes: []").steps
    assert {
        step.key: sorted(parent.key for parent in step.parents)
        for step in steps
        if step.time_column_name or "/models/" in step.key
    } == {
        "btc/bars": ["btc/files"],
        "lab/features": ["btc/bars"],
        "lab/embeddings": ["btc/bars"],
        "lab/labels": ["btc/bars"],
        "lab/splits": ["btc/bars", "lab/labels"],
        "lab/models/marginal": ["lab/features", "lab/labels", "lab/splits"],
        "lab/models/location_scale_tokens": ["lab/embeddings", "lab/features", "lab/labels", "lab/splits"],
        "lab/predictions": [
            *("lab/embeddings", "lab/features", "lab/labels"),
            *("lab/models/location_scale_tokens", "lab/models/marginal", "lab/splits"),
        ],
    }
    assert all(step.description and step.get_checks() for step in steps)


def test_embeddings_step_is_absent_unless_a_model_reads_it(tmp_path):
    assert "lab/embeddings" not in [step.key for step in load_study_graph(tmp_path, "models: [lightgbm]").steps]


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("size", ["quick", "full"])
def test_every_recipe_resolves(tmp_path, recipe, size):
    text = DATASET.replace("15m", "1m" if recipe.startswith(("minute", "intraday")) else "15m, funding: funding.csv")
    graph = load_graph(tmp_path, f"{text}studies:\n  lab: {{recipe: {recipe}, dataset: btc, size: {size}}}\n")
    assert len(graph.get_study_steps("lab").study.models) > 1


def test_extra_features_apply_only_to_learned_models_that_do_not_exclude_them(tmp_path):
    entries = (
        "models: [vol-table, lightgbm, {name: plain, type: lightgbm, without: [session_gone]}], extra_features: "
        "session_gone"
    )
    models = load_study_graph(tmp_path, entries).get_study_steps("lab").study.models
    assert [name for name, model in models.items() if "session_gone" in model.feature_names] == ["lightgbm"]


def test_a_file_without_studies_is_valid(tmp_path):
    assert [step.key for step in load_graph(tmp_path, DATASET + "studies:\n").steps][:2] == ["btc/files", "btc/bars"]


def test_crlf_and_a_bom_parse_identically(tmp_path):
    (tmp_path / "purgeline.yaml").write_bytes(DATASET.replace("\n", "\r\n").encode("utf-8-sig"))
    assert WorkspaceGraph(tmp_path).config == load_graph(tmp_path, DATASET).config


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "datasets: is missing"),
        ("datasets: [", "not valid YAML"),
        (DATASET + "studys: {}", "studys: unknown key. Did you mean 'studies'"),
        (DATASET.replace("interval", "intervall"), "datasets.btc.intervall: unknown key. Did you mean 'interval'"),
        (DATASET + DATASET, "'datasets' is repeated on line 3"),
        (DATASET.replace("btc", "'a;b'"), "is not a valid dataset"),
        (DATASET + "studies: {btc: {recipe: quantile-lab, dataset: btc}}", "is the name of two"),
        (DATASET + "studies: {lab: {recipe: quantile_lab}}", "Did you mean 'quantile-lab'"),
        (DATASET + "plugins: mine.py", "there is no file mine.py"),
    ],
)
def test_an_invalid_config_raises_a_specific_error(tmp_path, text, message):
    with pytest.raises(DataError, match=message):
        load_graph(tmp_path, text)


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ("horizon: [1]", "horizon: unknown key. Did you mean 'horizons'"),
        ("models: [ligthgbm]", "Did you mean 'lightgbm'"),
        (
            "models: [{name: a, type: lightgbm, params: {num_leafs: 3}}]",
            "params.num_leafs: unknown key. Did you mean 'num_leaves'",
        ),
        ("models: [{name: a, tpye: lightgbm}]", "Did you mean 'type'"),
        ("models: [lightgbm, lightgbm]", "the same name"),
        ("models: [{name: ../up, type: lightgbm}]", "should match pattern"),
        ("models: [{name: a, type: lightgbm, sweep: {num_leaves: 3}}]", "a list of values"),
        (f"models: [{{name: a, type: lightgbm, sweep: {{{'a.' * 40}a: [1]}}}}]", "32 dotted parts"),
        (f"models: [&m {{name: a, type: lightgbm, sweep: {{seed: {list(range(300))}}}}}, *m]", "more than 500 models"),
        (f"horizons: {list(range(1, 502))}", "at most 500 items"),
        ("split: {embargo: 3h}", "3h is under the longest horizon, 4h"),
        ("horizons: [20m]", "not a whole number of 15m bars"),
        ("ranking: {by: pinbal_skill}", "ranking.by: 'pinbal_skill' is unknown. Did you mean 'pinball_skill'"),
        ("ranking: {by: coverage_90}", "ranking.by: 'coverage_90' is a diagnostic"),
        ("ranking: {by: r2, beside: [covrage_90]}", "ranking.beside: 'covrage_90' is unknown. Did you mean 'cov"),
        ("horizons: [0]", "must be a number of bars"),
        ("stride: 4, fit_stride: 6", "a multiple of the stride"),
        ("extra_features: [funding_rate]", "needs `funding:`"),
        ("labels: {return: {kind: sign}}", "this name is reserved"),
    ],
)
def test_an_invalid_study_raises_a_specific_error(tmp_path, extra, message):
    with pytest.raises(DataError, match=message):
        load_study_graph(tmp_path, extra)


ALIAS_BOMB = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(12))
OVERSIZED_DOCUMENTS = {
    "alias bomb": (ALIAS_BOMB, "limit of .* keys and values"),
    "merge bomb": (ALIAS_BOMB.replace("[x]", "{x: 1}").replace("[", "{<<: [").replace("]", "]}"), "keys and values"),
    "alias of a long value": (f"a: &a {'x' * 9000}\nb: [{'*a,' * 9000}]", "with aliases expanded"),
    "alias chain": ("a0: &a0 []\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(40)), "32 levels"),
    "alias cycle": ("studies: &a {lab: *a}", "no complete value has that anchor"),
    "nesting": ("a: " + "[" * 3000 + "]" * 3000, "limit of 32 levels|maximum nesting depth"),
    "long value": ("a: " + "1:" * 9000 + "1", "10,000 characters"),
    "wrong tag": ("a: !!bool 3", "not valid YAML"),
}


@pytest.mark.parametrize("name", OVERSIZED_DOCUMENTS)
@pytest.mark.parametrize(("file_name", "read"), [("purgeline.yaml", purgeline.open), ("purgeline.lock", read_lock)])
def test_yaml_beyond_a_limit_is_refused_with_that_limit(tmp_path, file_name, read, name):
    text, message = OVERSIZED_DOCUMENTS[name]
    (tmp_path / file_name).write_text(text)
    with pytest.raises(DataError, match=message):
        read(tmp_path)


@pytest.mark.parametrize(
    ("key_count", "message"), [(80_000, "512 KiB"), (11_000, "20,000 keys"), (100, "There are 80 more errors")]
)
def test_a_large_mapping_gives_a_short_error(tmp_path, key_count, message):
    with pytest.raises(DataError, match=message) as raised:
        load_graph(tmp_path, DATASET + "".join(f"key{number}: 1\n" for number in range(key_count)))
    assert len(str(raised.value)) < 5000


def test_aliases_and_merge_keys_within_the_limits_are_expanded(tmp_path):
    text = "datasets:\n  a: &a {files: bars.csv, interval: 15m}\n  b: {<<: *a, interval: 1h}\n  c: *a\n"
    datasets = load_graph(tmp_path, text).config.datasets
    assert datasets["a"] == datasets["c"] != datasets["b"]
    assert datasets["b"].files == datasets["a"].files


def test_a_directory_without_a_config_suggests_init(tmp_path):
    with pytest.raises(DataError, match="purgeline init"):
        purgeline.open(tmp_path)


@pytest.mark.parametrize("recipe", RECIPES)
def test_the_config_written_by_init_resolves(tmp_path, recipe):
    write_workspace(tmp_path, [], recipe, ["BTCUSDT"])
    assert "lab/report" in [step.key for step in WorkspaceGraph(tmp_path).steps]
